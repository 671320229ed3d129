//! The files of `/proc`, in which a process chooses its own name.

use proptest::prelude::*;

use super::{config, damaged, is_plain, tokens};
use crate::monitor::proc::{parse_stat, parse_status};

const AFTER_NAME: &[u8] = b") S 3 4 5 0 -1 4194368 0 0 0 0 10 20 0 0 20 0 2 0 999 1 2 3 4 5 1234 0\n";
const STATUS: &[u8] = b"Name:\tpython\nTgid:\t40\nUid:\t1000\t0\t0\t0\nNStgid:\t40\t2\n";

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
    fn a_damaged_status_is_read_or_refused(text in damaged(STATUS.to_vec(), tokens())) {
        parse_status(&text);
    }
}
