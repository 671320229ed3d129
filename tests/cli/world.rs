//! A small machine for one test: PID, mount and network namespaces of its own, with stand-in GPUs.
//!
//! The test runs again inside as PID 1, so it adopts orphans, nothing outside can be seen, reached or
//! signalled, and whatever it leaves running ends with it.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

pub const MIB: u64 = 1 << 20;
/// What the stand-in charges for a context.
pub const CONTEXT: u64 = 518 * MIB;
pub const VRAMSCOPE: &str = env!("CARGO_BIN_EXE_vramscope");
pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Replaces /dev with one that has GPUs' device files and none of the machine's own.
const ENTER: &str = r#"set -e
dev=$STANDIN_DIR/dev; mkdir "$dev"; mount -t tmpfs -o mode=755 dev "$dev"; cd "$dev"
for name in null zero urandom tty; do : >$name; mount --bind /dev/$name $name; done
for minor in 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15; do : >nvidia$minor; done
mkdir pts; mkdir -m 1777 shm; mount -t devpts -o newinstance,ptmxmode=666 devpts pts
ln -s pts/ptmx ptmx; ln -s /proc/self/fd fd
mount --rbind "$dev" /dev; cd "$STANDIN_DIR"; exec "$@""#;

pub struct World {
    pub directory: PathBuf,
    scenario: RefCell<String>,
}

/// Runs the calling test in a world with the GPUs of `tests/scenarios/NAME.txt`.
pub fn within(scenario: &str, test: impl FnOnce(&World)) {
    if std::process::id() == 1 && std::env::var_os("STANDIN_DIR").is_some() {
        let world = World { directory: std::env::current_dir().unwrap(), scenario: RefCell::default() };
        world.add(&std::fs::read_to_string(format!("{ROOT}/tests/scenarios/{scenario}.txt")).unwrap());
        // Its only interface is loopback, which starts down.
        let raise = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))";
        Ran::of(Command::new(python()).args(["-ISc", raise])).ok();
        test(&world);
        return std::fs::write(world.directory.join("passed"), "").unwrap();
    }
    let mut unshare = crate::namespaces::unshare();
    let directory = tempfile::tempdir().unwrap();
    unshare.args(["sh", "-c", ENTER, "sh"]);
    unshare.arg(std::env::current_exe().unwrap());
    unshare.args(["--exact", std::thread::current().name().unwrap(), "--nocapture", "--include-ignored"]);
    unshare.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", directory.path());
    unshare.env("STANDIN_DIR", directory.path()).env("LD_LIBRARY_PATH", crate::standins::libraries(&[]));
    unshare.env("PYTHON", python()).env("PYTHONPATH", format!("{ROOT}/tests/standins/python"));
    let output = unshare
        .env("PYTHONPYCACHEPREFIX", env!("CARGO_TARGET_TMPDIR"))
        .output()
        .expect("these tests need unshare");
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!said.starts_with("unshare:"), "{said}{}", crate::namespaces::REMEDY);
    assert!(directory.path().join("passed").exists(), "{}\n{said}", output.status);
}

/// The interpreter itself, not a shim that would run in its place. `PYTHON` picks another.
pub fn python() -> String {
    static FOUND: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
        std::env::var("PYTHON").unwrap_or_else(|_| {
            let asked = Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).output();
            String::from_utf8(asked.expect("these tests need python3").stdout).unwrap().trim().into()
        })
    });
    FOUND.clone()
}

/// Polls until `condition` gives a value.
#[track_caller]
pub fn wait_for<T>(mut condition: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(Instant::now() < deadline, "the condition did not come true");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    wait_for(|| condition().then_some(()));
}

/// The state letter of a process, if it exists.
pub fn state(pid: u32) -> Option<char> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.chars().next()
}

pub fn is_running(pid: u32) -> bool {
    state(pid).is_some_and(|state| state != 'Z')
}

pub fn signal(pid: u32, signal: rustix::process::Signal) {
    assert_eq!(std::process::id(), 1, "signals are sent only inside a world");
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// How a run of the executable ended.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.stdin(Stdio::null()).output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!err.contains("panicked"), "{err}");
        Self { code: output.status.code().unwrap(), out, err }
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.out
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{self:?}"))
    }

    /// The run ended with this code and one message, which has all these words.
    #[track_caller]
    pub fn fails(&self, code: i32, words: &[&str]) {
        let messages: Vec<&str> = self.err.lines().filter(|line| line.starts_with("vramscope: ")).collect();
        assert!(self.code == code && messages.len() == 1, "{self:?}");
        assert!(words.iter().all(|word| messages[0].contains(word)), "{self:?}");
    }
}

pub fn vramscope(arguments: &str) -> Command {
    let mut command = Command::new(VRAMSCOPE);
    command.args(arguments.split_whitespace());
    command
}

pub fn run(arguments: &str) -> Ran {
    Ran::of(&mut vramscope(arguments))
}

/// The JSON document of one look.
pub struct Document(pub Value);

impl Document {
    pub fn entries(&self, pid: u32) -> Vec<&Value> {
        self.0["processes"].as_array().unwrap().iter().filter(|process| process["pid"] == pid).collect()
    }

    #[track_caller]
    pub fn entry(&self, pid: u32) -> &Value {
        let entries = self.entries(pid);
        assert_eq!(entries.len(), 1, "{pid} in {}", self.0);
        entries[0]
    }

    pub fn findings(&self, kind: &str) -> Vec<&Value> {
        self.0["findings"].as_array().unwrap().iter().filter(|finding| finding["kind"] == kind).collect()
    }

    #[track_caller]
    pub fn finding(&self, kind: &str) -> &Value {
        assert_eq!(self.findings(kind).len(), 1, "{}", self.0);
        self.findings(kind)[0]
    }
}

/// An orphan is certain in it after the shortest watch.
pub fn look() -> Document {
    Document(run("--json --idle 0.4").json())
}

/// Looks until the job's own figures, which a busy machine can delay, satisfy `condition`.
#[track_caller]
pub fn entry_when(pid: u32, condition: impl Fn(&Value) -> bool) -> Value {
    wait_for(|| look().entries(pid).into_iter().find(|entry| condition(entry)).cloned())
}

/// Looks until there is a finding of this kind.
#[track_caller]
pub fn finding_of(kind: &str) -> Value {
    wait_for(|| look().findings(kind).first().copied().cloned())
}

#[track_caller]
pub fn says(value: &Value, words: &str) {
    assert!(value.as_str().is_some_and(|text| text.contains(words)), "{value} lacks {words:?}");
}

impl World {
    /// Adds lines to the scenario.
    pub fn add(&self, lines: &str) {
        self.scenario.borrow_mut().extend([lines, "\n"]);
        self.save();
    }

    pub fn remove(&self, line: &str) {
        self.scenario.replace_with(|scenario| scenario.replace(line, ""));
        self.save();
    }

    fn save(&self) {
        std::fs::write(self.directory.join("draft"), &*self.scenario.borrow()).unwrap();
        std::fs::rename(self.directory.join("draft"), self.directory.join("scenario")).unwrap();
    }

    /// What the stand-in drivers have logged of one process, such as `context gpu=1`.
    pub fn events(&self, pid: u32) -> Vec<String> {
        let log = std::fs::read_to_string(self.directory.join("events")).unwrap_or_default();
        let own = log.lines().filter(|line| line.split(' ').any(|word| word == format!("pid={pid}")));
        own.map(|line| line.replace(&format!(" pid={pid}"), "")).collect()
    }

    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.directory.join(name);
        std::fs::create_dir_all(path.parent().unwrap_or(Path::new("/"))).unwrap();
        std::fs::write(&path, text).unwrap();
        path
    }
}
