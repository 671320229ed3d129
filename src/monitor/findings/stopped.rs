//! `stopped`: a suspended process keeps all its memory, though its terminal looks as if it had quit.

use super::subject::by_process;
use crate::monitor::advice::{Advice, Program::*};
use crate::monitor::model::{Finding, Kind, Model, Severity};

pub fn find(model: &Model) -> Vec<Finding> {
    // State `t` is a debugger or a profiler at work, and often lasts only a moment.
    let stopped = by_process(model, |process| process.state == 'T').into_iter();
    stopped
        .map(|(pid, rows)| {
            let mut finding = Finding::about(Kind::Stopped, Severity::Problem, model, &rows);
            finding.evidence =
                format!("{} is held by {pid}, which is stopped, as by Ctrl-Z.", finding.size_and_place());
            let [resume, kill] = [Kill.run("-CONT", &[pid]), Vramscope.run("kill", &[pid])];
            finding.advice = advice!["Resume it with `fg` or ", resume, ", or end it with ", kill, "."];
            finding
        })
        .collect()
}
