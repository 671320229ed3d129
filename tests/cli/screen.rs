//! The screen, on a real pseudo-terminal.

use rustix::process::Signal;

use crate::job::{CACHING, Job, dead_family};
use crate::terminal::Terminal;
use crate::world::*;

#[test]
fn e_says_what_will_come_back_and_then_what_did() {
    within("two-gpus", |_| {
        let job = Job::attached(CACHING);
        let mut terminal = Terminal::open("");
        terminal.shows("300 MiB is cache and only 100 MiB is live");
        for answer in ["n", "y"] {
            terminal.press("E");
            terminal.shows(&format!("{} would return 300 MiB.", job.pid));
            terminal.press(answer);
            terminal.wait(|text| !text.contains("Empty the cache of"));
        }
        terminal.shows("returned 300 MiB (predicted 300 MiB)");
        terminal.press(" ");
        terminal.shows("618M");
        terminal.press("q");
        assert_eq!(terminal.exits(), 0);
    });
}

#[test]
fn k_lists_a_whole_family_ends_it_and_reports_the_memory() {
    within("two-gpus", |_| {
        let (_, workers) = dead_family(Job::attached);
        let bystander = Job::plain(CACHING);
        let mut terminal = Terminal::open("");
        terminal.shows("orphan ×2");
        terminal.press("K");
        let question = terminal.shows("4.5 GiB should come back");
        assert!(workers.iter().all(|worker| question.contains(&format!(" {worker}  root"))), "{question}");
        terminal.press("y");
        terminal.shows(&format!("Ended {}, {}; returned 4.5 GiB.", workers[0], workers[1]));
        assert!(!workers.into_iter().any(is_running) && is_running(bystander.pid));
    });
}

#[test]
fn a_pid_reused_while_the_question_is_open_gets_no_signal() {
    within("two-gpus", |_| {
        let mut chosen = Job::plain(CACHING);
        let mut terminal = Terminal::open("");
        terminal.shows("918M");
        terminal.press("K");
        terminal.shows("End 1 process?");
        chosen.kill();
        let heir = wait_for(|| {
            std::fs::write("/proc/sys/kernel/ns_last_pid", (chosen.pid - 1).to_string()).unwrap();
            Some(Job::plain(CACHING)).filter(|job| job.pid == chosen.pid)
        });
        terminal.press("y");
        terminal.shows("had exited already");
        assert!(is_running(heir.pid));
    });
}

#[test]
fn read_only_and_the_demo_have_no_actions() {
    within("two-gpus", |_| {
        let job = Job::attached(CACHING);
        for (arguments, badge) in [("--readonly", "read-only"), ("--demo", "recording")] {
            let mut terminal = Terminal::open(arguments);
            terminal.wait(|text| text.contains(badge) && text.contains("attached"));
            for key in ["E", "K"] {
                terminal.press(key);
                terminal.shows("No actions");
                terminal.press("y");
                terminal.wait(|text| !text.contains("No actions"));
            }
            terminal.press("q");
            assert_eq!(terminal.exits(), 0);
        }
        assert_eq!(look().entry(job.pid)["memory"]["cached"], 300 * MIB);
    });
}

#[test]
fn the_terminal_is_restored_after_ctrl_c_in_help_and_after_each_signal() {
    within("two-gpus", |_| {
        for ending in [None, Some(Signal::TERM), Some(Signal::INT), Some(Signal::HUP)] {
            let mut terminal = Terminal::open("");
            terminal.shows("No GPU processes");
            terminal.press("?");
            terminal.shows("used = live + cached + other");
            match ending {
                Some(ending) => signal(terminal.child.id(), ending),
                None => terminal.press("\x03"),
            }
            assert_eq!(terminal.exits(), 0);
        }
    });
}

#[test]
fn ctrl_z_gives_the_terminal_back_until_it_is_continued() {
    within("two-gpus", |_| {
        let mut terminal = Terminal::open("");
        terminal.shows("No GPU processes");
        terminal.press("\x1a");
        wait_until(|| state(terminal.child.id()) == Some('T'));
        assert!(terminal.is_restored());
        signal(terminal.child.id(), Signal::CONT);
        terminal.shows("No GPU processes");
    });
}

/// The screen as a job of an interactive shell, and its PID.
fn under_job_control() -> (Terminal, u32) {
    let mut terminal = Terminal::shell("exec bash --norc -i", (130, 40));
    terminal.press(&format!("sh -c 'echo $$ >pid; exec {VRAMSCOPE} --interval 9999'\r"));
    terminal.shows("No GPU processes");
    (terminal, std::fs::read_to_string("pid").unwrap().trim().parse().unwrap())
}

#[test]
fn fg_restores_the_screen_after_a_stop_that_cannot_be_caught() {
    within("two-gpus", |_| {
        let (mut terminal, pid) = under_job_control();
        for detour in ["", "bg; wait %1; "] {
            signal(pid, Signal::STOP);
            terminal.shows("Stopped");
            terminal.press(&format!("clear; {detour}echo cleared$?; fg\r"));
            terminal.wait(|text| text.contains("No GPU processes") && !text.contains("Stopped"));
            assert!(terminal.is_raw() && !terminal.text().contains("cleared"));
        }
        terminal.press("q");
        wait_until(|| !is_running(pid));
    });
}

#[test]
fn a_shells_kill_ends_a_suspended_screen() {
    within("two-gpus", |_| {
        let (mut terminal, pid) = under_job_control();
        terminal.press("\x1a");
        terminal.shows("Stopped");
        terminal.press("kill %1\r");
        wait_until(|| !is_running(pid));
    });
}

#[test]
fn term_ends_it_while_the_terminal_is_not_reading() {
    within("two-gpus", |_| {
        let mut terminal = Terminal::open("--interval 0.01");
        terminal.shows("No GPU processes");
        terminal.stop_reading();
        signal(terminal.child.id(), Signal::TERM);
        assert!(wait_for(|| terminal.child.try_wait().unwrap()).success());
        assert!(!terminal.is_raw());
    });
}

#[test]
fn a_locale_that_is_not_utf_8_gets_ascii_except_in_json() {
    within("two-gpus", |_| {
        let code =
            "graph = torch.cuda.CUDAGraph(); graph.capture_begin(); Tensor(2048 * MIB); graph.capture_end()";
        let _job = Job::puppet(vramscope("run --").arg(python()).args(["-X", "é"]), code);
        finding_of("fragmented");
        for (locale, is_ascii) in [
            ("LC_ALL=C LANG=en_US.UTF-8", true),
            ("LC_CTYPE=POSIX", true),
            ("LANG=de_DE.ISO-8859-1", true),
            ("LC_ALL= LC_CTYPE=C.utf8 LANG=C", false),
        ] {
            let printed = |arguments: &str| {
                let variables = locale.split(' ').map(|setting| setting.split_once('=').unwrap());
                Ran::of(vramscope(arguments).envs(variables)).ok()
            };
            assert_eq!(
                ["--once", "doctor"].map(|command| printed(command).is_ascii()),
                [is_ascii; 2],
                "{locale}"
            );
            assert!(printed("--json").contains('é'));
            let mut terminal = Terminal::shell(&format!("{locale} exec {VRAMSCOPE}"), (130, 40));
            assert_eq!(terminal.shows("fragmented").is_ascii(), is_ascii, "{locale}");
        }
    });
}

#[test]
fn it_exits_when_the_terminal_closes_with_sighup_ignored() {
    within("two-gpus", |_| {
        let mut terminal =
            Terminal::shell(&format!("trap '' HUP; exec {VRAMSCOPE} --interval 9999"), (80, 24));
        terminal.shows("No GPU processes");
        terminal.hang_up();
        assert_eq!(terminal.exits(), 0);
    });
}

#[test]
fn the_signal_menu_asks_and_reports_what_came_of_it() {
    within("two-gpus", |_| {
        let job = Job::plain(CACHING);
        let mut terminal = Terminal::open("");
        terminal.shows("918M");
        terminal.press("\x1b[20~jjjj\r");
        terminal.shows("Send STOP to 1 process?");
        terminal.press("y");
        terminal.shows("got STOP and is stopped");
        assert_eq!(state(job.pid), Some('T'));
        terminal.press("nT");
        terminal.shows("Send TERM to 1 process?");
        terminal.press("y");
        terminal.shows(&format!("Ended {}; returned 918 MiB.", job.pid));
    });
}

#[test]
fn the_environment_is_shown_with_secrets_masked_and_is_never_recorded() {
    within("two-gpus", |_| {
        let mut command = std::process::Command::new(python());
        let _job = Job::puppet(
            command.env("HF_TOKEN", "hunter2").env("RANK", "3").env("SLURM_JOB_ID", "42"),
            CACHING,
        );
        let mut terminal = Terminal::open("");
        terminal.shows("slurm 42 rank 3");
        terminal.press("e");
        let shown = terminal.shows("HF_TOKEN=********");
        run("record file --count 1").ok();
        assert!(
            shown.contains("RANK=3")
                && !(shown + &std::fs::read_to_string("file").unwrap()).contains("hunter2")
        );
    });
}

#[test]
fn a_click_selects_and_the_tree_finds_a_living_jobs_workers() {
    within("two-gpus", |_| {
        let (_first, mut second) = (Job::plain(CACHING), Job::plain("kept = Tensor(200 * MIB)"));
        second.run("forks(1)");
        let mut terminal = Terminal::shell(&format!("exec {VRAMSCOPE}"), (200, 40));
        let is_second = |line: &str| line.contains("718M") && line.contains("root");
        let row = terminal.shows("718M").lines().position(is_second).unwrap() + 1;
        terminal.press(&format!("\x1b[<0;20;{row}M"));
        terminal.wait(|text| text.lines().any(|line| is_second(line) && line.contains('▸')));
        terminal.press("t");
        terminal.shows("└─ pt_data_worker");
    });
}

#[test]
fn a_replay_pauses_and_seeks_both_ways() {
    within("two-gpus", |_| {
        let mut terminal = Terminal::open("--demo --interval 9999");
        terminal.shows("orphan ×4");
        terminal.press("p{");
        terminal.wait(|text| text.contains("paused") && !text.contains("orphan ×4"));
        terminal.press("]]]]]]");
        terminal.shows("orphan ×4");
    });
}

#[test]
fn filter_flags_narrow_every_output_and_leave_the_gpus_figures_whole() {
    within("two-gpus", |_| {
        let jobs = [Job::plain(CACHING), Job::plain(CACHING), Job::plain("kept = Tensor(MIB, 1)")];
        let count =
            |flags: &str| run(&format!("--json {flags}")).json()["processes"].as_array().unwrap().len();
        assert_eq!(
            ["--gpu 1", "--gpu 0,1", "--user root", "--user 0", "--user nobody"].map(count),
            [1, 3, 3, 3, 0]
        );
        let document = run(&format!("--json --pid {}", jobs[0].pid)).json();
        assert_eq!(
            (document["processes"].as_array().unwrap().len(), &document["gpus"][0]["memory"]["used"]),
            (1, &(2 * 918 * MIB).into())
        );
        let table = run("--once --gpu 1 --ascii").ok();
        assert!(table.is_ascii() && table.matches("H100").count() == 1, "{table}");
        run("--once --gpu 7").fails(2, &["no GPU 7"]);
    });
}

#[test]
fn a_job_that_has_attached_since_the_last_sample_can_be_asked() {
    within("two-gpus", |_| {
        let mut job = Job::plain(CACHING);
        let mut terminals = [(); 2].map(|()| Terminal::open("--interval 3600"));
        terminals.iter_mut().for_each(|terminal| drop(terminal.shows("918M")));
        job.run(&format!("sys.path.append(subprocess.getoutput('{VRAMSCOPE} python-path'))"));
        job.run("import vramscope; vramscope.attach()");
        for (terminal, (key, answer)) in
            terminals.iter_mut().zip([("E", "would return 300 MiB"), ("w", "100 MiB  kept")])
        {
            terminal.press(key);
            terminal.shows(answer);
        }
    });
}
