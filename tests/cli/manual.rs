//! The guide works as it is printed, and the manual's links lead somewhere.

use std::path::Path;
use std::process::Command;

use crate::job::Job;
use crate::world::*;

const TRAINING: &str = "from antics import *; losses = []
def step():
    losses.append(Tensor(MIB)); hidden = Tensor(100 * MIB); time.sleep(0.05)
";

fn blocks(language: &str) -> Vec<String> {
    let guide = std::fs::read_to_string(format!("{ROOT}/docs/guide.md")).unwrap();
    let opening = format!("```{language}\n");
    let found =
        Vec::from_iter(guide.split(&opening).skip(1).map(|rest| rest.split("```").next().unwrap().into()));
    assert!(!found.is_empty());
    found
}

#[test]
fn the_guide_works_as_it_is_printed() {
    within("two-gpus", |world| follow_the_guide(world, Path::new(VRAMSCOPE)));
}

pub fn follow_the_guide(world: &World, executable: &Path) {
    for block in blocks("console") {
        let (command, shown) = block.strip_prefix("$ vramscope ").unwrap().split_once('\n').unwrap();
        let printed =
            Ran::of(Command::new(executable).args(command.split(' ')).current_dir(ROOT).env_clear()).ok();
        // A line of `...` stands for those that are left out.
        let mut rest = &*printed;
        for (place, part) in shown.split("...\n").enumerate() {
            let at =
                rest.find(part).filter(|&at| place > 0 || at == 0).unwrap_or_else(|| panic!("{printed}"));
            rest = &rest[at + part.len()..];
        }
        assert!(rest.is_empty() || shown.ends_with("...\n"), "{printed}");
    }
    world.write("train.py", &format!("{TRAINING}step()"));
    let mut job =
        Job::puppet(Command::new(executable).args(["run", &python()]), &format!("{TRAINING}step()"));
    entry_when(job.pid, |entry| entry["attached"] == true);
    job.tell("while True: step()");
    for line in blocks("sh").concat().lines() {
        let line = line.replace("4120", &job.pid.to_string()).replace("python", &python());
        let words = line.split(' ').skip(1).chain(line.contains(" peak ").then_some("--seconds=1"));
        let printed = Ran::of(Command::new(executable).args(words)).ok();
        assert!(!line.contains("holders") || printed.contains("losses"), "{printed}");
    }
}

fn anchor(heading: &str) -> String {
    let title = heading.trim_start_matches('#').trim().to_lowercase();
    title.replace(|letter: char| !letter.is_alphanumeric() && !" -_".contains(letter), "").replace(' ', "-")
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let pages = std::fs::read_dir(format!("{ROOT}/docs")).unwrap().map(|entry| entry.unwrap().path());
    let mut broken = Vec::new();
    for page in pages.chain(["README.md", "CHANGELOG.md"].map(|name| Path::new(ROOT).join(name))) {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            let has_heading =
                |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted);
            if !target.exists()
                || !(wanted.is_empty() || std::fs::read_to_string(target).is_ok_and(has_heading))
            {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
