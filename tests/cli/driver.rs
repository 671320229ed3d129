//! A driver that is missing, broken or odd.

use crate::terminal::Terminal;
use crate::world::*;

#[test]
fn with_no_driver_every_command_names_the_cause_and_exits_3() {
    within("two-gpus", |world| {
        // A file that is no library stops the loader before it can reach a real driver.
        let broken = world.write("broken/libnvidia-ml.so.1", "");
        for command in ["", "--json", "empty-cache 1", "kill 1 --yes", "record file"] {
            Ran::of(vramscope(command).env("LD_LIBRARY_PATH", broken.parent().unwrap()))
                .fails(3, &["libnvidia-ml.so.1", "--demo"]);
        }
        assert!(!world.directory.join("file").exists());
    });
}

#[test]
fn a_version_mismatch_is_named_and_the_terminal_restored() {
    within("two-gpus", |world| {
        world.add("fault call=nvmlInit_v2 result=18");
        run("--once").fails(3, &["version mismatch", "Reboot", "--demo"]);
        let mut terminal = Terminal::open("");
        assert_eq!(terminal.exits(), 3);
        terminal.shows("version mismatch");
    });
}

#[test]
fn the_monitor_never_loads_cuda() {
    within("two-gpus", |world| {
        let mut terminal = Terminal::open("");
        terminal.shows("No GPU processes");
        assert_eq!(world.events(terminal.child.id()), ["nvml-init"]);
        assert!(
            !std::fs::read_to_string(format!("/proc/{}/maps", terminal.child.id()))
                .unwrap()
                .contains("libcuda")
        );
    });
}

#[test]
fn a_hung_driver_leaves_the_screen_working_and_shows_the_datas_age() {
    within("two-gpus", |world| {
        let hang = "fault call=nvmlDeviceGetMemoryInfo_v2 gpu=1 result=hang";
        let mut terminal = Terminal::open("--interval 0.05");
        terminal.shows("No GPU processes");
        let threads = |pid: u32| std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().count();
        let before = threads(terminal.child.id());
        world.add(hang);
        let _job = crate::job::Job::plain("kept = Tensor(100 * MIB)");
        terminal.wait(|text| text.contains("has not answered for") && text.contains("618M"));
        terminal.press("?");
        terminal.shows("used = live");
        assert!(threads(terminal.child.id()) <= before + 2);
        says(&look().0["gpus"][1]["error"], "has not answered");

        terminal.press(" ");
        world.remove(hang);
        terminal.wait(|text| !text.contains("has not answered for") && !text.contains("used = live"));
        world.add("fault call=* result=hang");
        terminal.shows("has not answered for");
        terminal.press("q");
        assert_eq!(terminal.exits(), 0);
    });
}
