//! Reads the value of `--hosts`: Slurm's notation, as in `gpu[01-04,07],a9`, or `@` and a file of such lists.
//!
//! A name that passes is safe to give to `ssh`, which may put it into a user's `ProxyCommand`: it is never an
//! option, and has nothing in it that a shell would obey.

use std::io::Read;

use crate::monitor::text::{Text, clip};

/// Each host costs two processes and three descriptors, of a usual limit of 1,024.
pub const MOST_HOSTS: usize = 256;
const FILE_LIMIT: u64 = 1 << 20;
const LONGEST_NAME: usize = 255;
/// What MPI's host files say of a host without changing how it is reached.
const SLOT_SETTINGS: [&str; 5] = ["slots", "max_slots", "max-slots", "cpu", "count"];

/// The hosts in the order given, each once. The error says what to give instead.
pub fn parse(value: &str) -> Result<Vec<Text>, String> {
    let mut hosts = Vec::new();
    match value.strip_prefix('@') {
        Some(path) => add_file(&mut hosts, &read(path)?)?,
        None => add_list(&mut hosts, value)?,
    }
    if hosts.is_empty() { Err("it names no host".into()) } else { Ok(hosts) }
}

fn read(path: &str) -> Result<String, String> {
    // A shell does not expand a tilde after the `@`.
    let path = path
        .strip_prefix("~/")
        .and_then(|rest| Some(std::env::home_dir()?.join(rest)))
        .unwrap_or(path.into());
    let mut text = String::new();
    match std::fs::File::open(path).and_then(|file| file.take(FILE_LIMIT + 1).read_to_string(&mut text)) {
        Ok(length) if length as u64 > FILE_LIMIT => Err("the file is larger than 1 MiB".into()),
        Ok(_) => Ok(text),
        Err(error) => Err(format!("the file cannot be read: {error}")),
    }
}

fn add_file(hosts: &mut Vec<Text>, text: &str) -> Result<(), String> {
    let text = text.replace('\u{feff}', "").replace("\r\n", "\n");
    for (place, line) in text.split(['\n', '\r']).enumerate() {
        add_line(hosts, line).map_err(|why| format!("line {}: {why}", place + 1))?;
    }
    Ok(())
}

fn add_line(hosts: &mut Vec<Text>, line: &str) -> Result<(), String> {
    let line = line.split('#').next().unwrap_or_default();
    let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let mut names = Vec::new();
    for word in line.split_whitespace() {
        match (word.split_once('='), word.split_once(':')) {
            (Some((key, slots)), _) if SLOT_SETTINGS.contains(&&*key.to_lowercase()) && is_number(slots) => {}
            (Some(_), _) => {
                return Err(format!(
                    "{} is not understood. Only counts such as slots=8 may follow a host; put users and ports \
                     in ~/.ssh/config",
                    quoted(word)
                ));
            }
            // MPICH writes its slots so. A number that could be a port for SSH is refused with the name.
            (_, Some((name, slots))) if slots.parse().is_ok_and(|slots: u32| slots < 1024 && slots != 22) => {
                names.push(name);
            }
            _ => names.push(word),
        }
    }
    add_list(hosts, &names.join(" "))
}

fn add_list(hosts: &mut Vec<Text>, list: &str) -> Result<(), String> {
    let mut is_in_brackets = false;
    let separates = |letter: char| {
        is_in_brackets = letter == '[' || (is_in_brackets && letter != ']');
        !is_in_brackets && (letter == ',' || letter.is_whitespace())
    };
    for pattern in list.split(separates).filter(|pattern| !pattern.is_empty()) {
        for name in expand(pattern)? {
            let name = checked(&name)?;
            // Some schedulers name a host once for each of its slots.
            if !hosts.contains(&name) {
                hosts.push(name);
            }
        }
        within_limit(hosts.len() as u64)?;
    }
    Ok(())
}

/// `rack[1-2]n[01,03]` is four names.
fn expand(pattern: &str) -> Result<Vec<String>, String> {
    if pattern.len() > 16 * LONGEST_NAME {
        return Err(format!("{} is too long for a host's name", quoted(pattern)));
    }
    let malformed = || format!("{} has a malformed range; write it as in gpu[01-04,07]", quoted(pattern));
    let mut parts = pattern.split('[');
    let mut names = vec![parts.next().unwrap_or_default().to_owned()];
    for part in parts {
        let (ranges, suffix) = part.split_once(']').ok_or_else(malformed)?;
        let mut endings = Vec::new();
        for range in ranges.split(',') {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            let number = |digits: &str| digits.trim().parse::<u32>().ok();
            let bounds = number(low).zip(number(high)).filter(|(first, last)| first <= last);
            let ((first, last), width) = (bounds.ok_or_else(malformed)?, low.trim().len());
            within_limit(names.len() as u64 * (endings.len() as u64 + u64::from(last - first) + 1))?;
            endings.extend((first..=last).map(|number| format!("{number:0width$}{suffix}")));
        }
        names = names.iter().flat_map(|name| endings.iter().map(move |end| format!("{name}{end}"))).collect();
    }
    Ok(names)
}

fn within_limit(hosts: u64) -> Result<(), String> {
    if hosts > MOST_HOSTS as u64 { Err(format!("it names more than {MOST_HOSTS} hosts")) } else { Ok(()) }
}

fn checked(name: &str) -> Result<Text, String> {
    let address = name.strip_prefix("ssh://");
    let bare = address.unwrap_or(name);
    let is_plain = |word: &str| {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-:%+".contains(letter);
        word.starts_with(|first: char| first.is_ascii_alphanumeric() || "_:".contains(first))
            && word.chars().all(is_allowed)
    };
    let remedy = if bare.contains('/') {
        "to read a file, put @ before its path"
    } else if !bare.split('@').all(is_plain) || name.len() > LONGEST_NAME {
        "give names as in gpu01, ada@gpu01 or gpu[01-04], with commas between them"
    } else if bare.split('@').next_back().is_some_and(is_number) {
        "ssh would take a bare number for an address; write a count as slots=8"
    } else if address.is_none() && bare.matches(':').count() == 1 {
        "write a port as in ssh://gpu01:2222, and a count in a file as slots=8"
    } else {
        return Ok(name.into());
    };
    Err(format!("{} is not a host's name; {remedy}", quoted(name)))
}

fn is_number(word: &str) -> bool {
    word.bytes().all(|digit| digit.is_ascii_digit())
}

fn quoted(word: &str) -> String {
    format!("`{}`", clip(&Text::from(word), 60))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_file(text: &str) -> Result<String, String> {
        let mut hosts = Vec::new();
        add_file(&mut hosts, text).map(|()| joined(hosts))
    }

    fn joined(hosts: Vec<Text>) -> String {
        hosts.iter().map(Text::to_string).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn slurms_lists_expand_in_order() {
        for (list, expected) in [
            ("gpu[01-03,07],a9", "gpu01 gpu02 gpu03 gpu07 a9"),
            ("n[9-10]-ib, n9-ib", "n9-ib n10-ib"),
            ("r[1-2]n[098-099]", "r1n098 r1n099 r2n098 r2n099"),
            ("ada@10.0.0.[1-2] fe80::1\nssh://b:2222,", "ada@10.0.0.1 ada@10.0.0.2 fe80::1 ssh://b:2222"),
        ] {
            assert_eq!(parse(list).map(joined).as_deref(), Ok(expected));
        }
        assert_eq!(parse("n[1-256]").unwrap().len(), MOST_HOSTS);
    }

    #[test]
    fn what_ssh_or_a_shell_would_obey_is_refused() {
        for name in
            ["-oProxyCommand=x", "-v", "a@-v", "ssh://-v", "a;b", "$(a)", "`a`", "a|b", "a\x1b", "a]", "a@"]
        {
            let error = parse(name).unwrap_err();
            assert!(error.contains("is not a host's name") && !error.contains('\x1b'), "{error}");
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (list, words) in [
            ("", "no host"),
            ("gpu[4-1]", "malformed range"),
            ("gpu[1-", "malformed range"),
            ("gpu[]", "malformed range"),
            ("n[0-4294967295]", "more than 256"),
            ("r[1-20]n[1-20]", "more than 256"),
            ("a[1-200],b[1-200]", "more than 256"),
            ("./hosts", "put @"),
            ("gpu01:2222", "ssh://"),
            ("@/nonexistent", "cannot be read"),
            ("@/dev/zero", "larger than 1 MiB"),
        ] {
            assert!(parse(list).is_err_and(|error| error.contains(words)), "{list}: {:?}", parse(list));
        }
    }

    #[test]
    fn a_file_is_read_as_people_write_it() {
        let text = "\u{feff}# The lab\r\n\r\n  a slots=8 max_slots = 16 # old\r\nb:4\nb:4\rc[1, 2]\td,e";
        assert_eq!(of_file(text).as_deref(), Ok("a b c1 c2 d e"));
        for (text, words) in
            [("a\nb port=2222", "line 2: `port=2222`"), ("a 8", "slots=8"), ("a:22", "ssh://")]
        {
            assert!(of_file(text).is_err_and(|error| error.contains(words)), "{:?}", of_file(text));
        }
    }
}
