//! The files of `/proc`, in which a process chooses its own name.

use proptest::prelude::*;

use super::{config, damaged, is_plain, tokens};
use crate::monitor::proc::{parse_stat, parse_status};

const AFTER_NAME: &[u8] = b") S 3 4 5 0 -1 4194368 0 0 0 0 10 20 0 0 20 0 2 0 999 1 2 3 4 5 1234 0\n";
const STATUS: [&str; 4] = ["Name:\tpython", "Tgid:\t40", "Uid:\t1000\t0\t0\t0", "NStgid:\t40\t2"];

fn stat_line(name: &[u8]) -> Vec<u8> {
    [b"7 (", name, AFTER_NAME].concat()
}

proptest! {
    #![proptest_config(config(2_000))]

    #[test]
    fn a_damaged_stat_gives_a_plain_name_or_nothing(line in damaged(stat_line(b"python"), tokens())) {
        prop_assert!(parse_stat(&line).is_none_or(|stat| is_plain(&stat.name)));
    }

    #[test]
    fn no_name_changes_another_field(name in damaged(b"a) Z 1 (b".to_vec(), tokens())) {
        let (mut named, plain) = (parse_stat(&stat_line(&name)).unwrap(), parse_stat(&stat_line(b"x")).unwrap());
        named.name = plain.name.clone();
        prop_assert_eq!(named, plain);
    }

    #[test]
    fn a_damaged_status_gives_what_its_intact_lines_say(
        (place, line) in (0..4usize).prop_flat_map(|place| (Just(place), damaged(STATUS[place].into(), tokens()))),
    ) {
        let mut lines = STATUS.map(Vec::from);
        lines[place] = line;
        let Some(status) = parse_status(&lines.join(&b'\n')) else {
            prop_assert!(matches!(place, 1 | 2), "only Tgid and Uid are needed");
            return Ok(());
        };
        // A figure is its own line's, and a damaged line gives only a number that is written in it.
        let words = String::from_utf8_lossy(&lines[place]).into_owned();
        let is_written = |figure| words.split(|letter: char| !letter.is_ascii_digit()).any(|word| word.parse() == Ok(figure));
        for (line, figure, expected) in [(1, status.process, 40), (2, status.uid, 1000), (3, status.inner_pid, 2)] {
            let is_fallback = line == 3 && figure == status.process;
            let is_right = if line == place { is_written(figure) || is_fallback } else { figure == expected };
            prop_assert!(is_right, "{:?}", status);
        }
    }
}
