//! `vramscope holders` in the monitor. The walk itself is tested in `tests/python`.

use crate::job::Job;
use crate::terminal::Terminal;
use crate::world::*;

#[test]
fn a_job_with_no_agent_is_told_why() {
    within("two-gpus", |_| {
        let plain = Job::plain("kept = Tensor(MIB)");
        run(&format!("holders {}", plain.pid)).fails(1, &["not attached", "vramscope attach"]);
        let (rust, _) = Job::example(&[]);
        run(&format!("holders {}", rust.pid)).fails(1, &["no Python agent"]);
    });
}

#[test]
fn the_details_lead_to_w_and_rows_expand() {
    within("two-gpus", |_| {
        let mut job = Job::attached("from models import *; nets, optimizers, schedulers = three_lists()");
        job.run("globals()['odd\\x1b[2J'] = Tensor(400 * MIB)");
        let mut terminal = Terminal::open("");
        terminal.shows("700M");
        terminal.press("\r");
        terminal
            .wait(|text| text.contains("peak live 700M") && text.contains("would return nothing; press w"));
        terminal.press("w");
        terminal.wait(|text| text.contains("schedulers[*].optimizer") && text.contains("odd\\u{1b}[2J"));
        terminal.press("j\r");
        terminal.shows("100 MiB  optimizers[1]");
    });
}

#[test]
fn a_walk_stops_when_the_screen_stops_waiting() {
    within("two-gpus", |_| {
        let mut job = Job::attached("from meddling import *; kept = Tensor(8 * MIB); hold_up_walks()");
        let mut terminal = Terminal::open("--timeout 600");
        terminal.shows("attached");
        terminal.press("w");
        wait_until(|| job.run("agent_is_in('explain')") == true);
        terminal.press("n");
        wait_until(|| job.run("agent_is_in('explain')") == false);
        assert!(terminal.child.try_wait().unwrap().is_none());
    });
}

#[test]
fn the_screen_shows_kinds_watches_growth_and_tidies_after_asking() {
    within("two-gpus", |_| {
        let mut job = Job::attached("from models import *; nets, optimizers, schedulers = three_lists()");
        job.run("def step(batch): 1 / 0\ntry: step(Tensor(50 * MIB))\nexcept Exception as error: sys.last_value = error");
        let mut terminal = Terminal::open("");
        terminal.shows("350M");
        terminal.press("\r");
        terminal.shows("weights 100M, optimizer 200M, tensors 50M");
        terminal.press("w");
        terminal.shows("r growth");
        terminal.press("r");
        terminal.shows("Watching for growth [");
        terminal.press("nD");
        terminal.wait(|text| text.contains("50 MiB  sys.last_traceback") && text.contains("y yes"));
        assert_eq!(job.run("hasattr(sys, 'last_value')"), true);
        terminal.press("y");
        terminal.shows("returned 50 MiB (predicted 50 MiB)");
    });
}
