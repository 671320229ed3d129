//! Shortens command lines so that similar jobs, such as those of a sweep, can still be told apart.

use std::collections::HashMap;

use itertools::Itertools;
use unicode_width::UnicodeWidthStr;

use crate::monitor::text::clip;

const ROUNDS: usize = 4;

/// Each command within `width`. One that does not fit first loses its program's folder, and those that would then be
/// cut to the same text keep what the others lack.
pub fn tell_apart(commands: &[String], width: usize) -> Vec<String> {
    let distinct = Vec::from_iter(commands.iter().map(String::as_str).unique());
    let namesakes = distinct.iter().map(|command| without_folder(command)).counts();
    let brief = |command| {
        Some(without_folder(command))
            .filter(|rest| command.width() > width && namesakes[rest] == 1)
            .unwrap_or(command)
    };
    let briefs = Vec::from_iter(distinct.iter().copied().map(brief));
    let clipped = briefs.iter().map(|command| clip(command, width)).collect();
    let shortened =
        HashMap::<_, _>::from_iter(distinct.iter().copied().zip(refine(&briefs, clipped, width, ROUNDS)));
    commands.iter().map(|command| shortened[command.as_str()].clone()).collect()
}

fn without_folder(command: &str) -> &str {
    let is_long_path = |word: &&str| word.starts_with(['/', '.', '~']) && word.matches('/').count() > 1;
    let program = command.split(' ').next().filter(is_long_path);
    &command[program.and_then(|program| program.rfind('/')).map_or(0, |slash| slash + 1)..]
}

/// Shortens anew each group of commands that are shown alike. A smaller group has less to keep.
fn refine(commands: &[&str], mut shown: Vec<String>, width: usize, rounds: usize) -> Vec<String> {
    let alike = (0..commands.len()).into_group_map_by(|&place| shown[place].clone());
    for places in alike.into_values().filter(|places| places.len() > 1 && rounds > 0) {
        let group = Vec::from_iter(places.iter().map(|&place| commands[place]));
        for (place, text) in places.into_iter().zip(refine(&group, shorten(&group, width), width, rounds - 1))
        {
            shown[place] = text;
        }
    }
    shown
}

fn shorten(group: &[&str], width: usize) -> Vec<String> {
    let mut kept = uncommon(group, |argument| vec![argument]);
    if kept.iter().any(|text| text.width() + "… ".width() > width) {
        kept = uncommon(group, |argument| argument.split([' ', '=', '/', ',']).collect());
    }
    let join = |(command, kept): (&&str, String)| {
        if kept.is_empty() {
            return clip(command, width);
        }
        let head = clip(command, width.saturating_sub(kept.width() + 1).max(1));
        clip(&format!("{head} {kept}"), width)
    };
    group.iter().zip(kept).map(join).collect()
}

/// For each command, the pieces of its arguments that not all of the group have under the same flag.
fn uncommon(group: &[&str], split: fn(&str) -> Vec<&str>) -> Vec<String> {
    let pieces = |command| {
        arguments(command).into_iter().flat_map(|argument: &str| {
            let flag = argument.split_once([' ', '=']).map(|(flag, _)| flag);
            split(argument).into_iter().map(move |piece| (flag, piece))
        })
    };
    let holders = group.iter().flat_map(|command| pieces(command).unique()).counts();
    let own = |command| pieces(command).filter(|piece| holders[piece] < group.len()).map(|it| it.1).join(" ");
    group.iter().map(|command| own(command)).collect()
}

/// Its words, with a flag and the value after it as one.
fn arguments(mut command: &str) -> Vec<&str> {
    let mut found = Vec::new();
    while !command.is_empty() {
        let (word, rest) = command.split_once(' ').unwrap_or((command, ""));
        let has_value =
            word.starts_with('-') && !word.contains('=') && !rest.is_empty() && !rest.starts_with('-');
        let end = if has_value { word.len() + 1 + rest.find(' ').unwrap_or(rest.len()) } else { word.len() };
        found.push(&command[..end]);
        command = command[end..].trim_start_matches(' ');
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown<const N: usize>(tails: [&str; N], width: usize) -> Vec<String> {
        tell_apart(&tails.map(|tail| format!("python train.py --model big {tail}")), width)
    }

    #[test]
    fn what_differs_is_kept_with_its_flag_where_there_is_room() {
        assert_eq!(shown(["--seed 1 -v", "--seed 2 -v"], 16), ["python… --seed 1", "python… --seed 2"]);
        assert_eq!(
            shown(["--lr 0.01 --seed 1", "--lr 0.1 --seed 2"], 14),
            ["python… 0.01 1", "python … 0.1 2"]
        );
        assert_eq!(shown(["--a 1 --b 2", "--a 2 --b 1"], 10), ["pytho… 1 2", "pytho… 2 1"]);
        assert_eq!(
            shown(["runs/名前/config.yaml", "runs/b/config.yaml"], 12),
            ["python… 名前", "python tr… b"]
        );
    }

    #[test]
    fn a_sweep_is_told_apart_among_other_jobs_of_the_same_python() {
        let sweep = |tail| format!("sweep.py --config configs/imagenet/base.yaml --model vit_tiny {tail}");
        let scripts = [
            "train.py victim steady".into(),
            "lit.py".into(),
            sweep("--lr 0.001 --batch-size 32"),
            sweep("--lr 0.0003 --batch-size 32"),
            sweep("--lr 0.001 --batch-size 64"),
        ];
        let commands = scripts.map(|script| format!("/opt/torch/.venv/bin/python {script}"));
        assert_eq!(
            tell_apart(&commands, 17),
            [
                "python train.py …",
                "python lit.py",
                "python … 0.001 32",
                "python… 0.0003 32",
                "python … 0.001 64"
            ]
        );
        assert!((8..140).all(|width| tell_apart(&commands, width).iter().all_unique()));
    }

    #[test]
    fn a_folder_stays_if_nothing_else_differs() {
        let commands = ["/envs/old/bin/python train.py", "/envs/new/bin/python train.py"].map(String::from);
        assert_eq!(tell_apart(&commands, 6), ["/… old", "/… new"]);
    }

    #[test]
    fn commands_that_are_equal_or_fit_are_only_clipped() {
        assert_eq!(shown(["-v", "-v"], 16), ["python train.py…"; 2]);
        assert_eq!(shown(["-v", "-v --resume"], 16), ["python train.py…", "python… --resume"]);
        assert_eq!(shown(["a", "b"], 40), ["python train.py --model big a", "python train.py --model big b"]);
        assert_eq!(shown(["a", "b"], 0), [""; 2]);
    }
}
