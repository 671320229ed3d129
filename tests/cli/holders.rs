//! `vramscope holders`, and its promise to leave the job as it found it.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::job::Job;
use crate::terminal::Terminal;
use crate::world::*;

const CLASSES: &str = "class Box:\n  def __init__(self, **fields): vars(self).update(fields)\n\
                       class Net(Box, torch.nn.Module): pass\nclass Adam(Box, torch.optim.Optimizer): pass\n";

fn job(code: &str) -> Job {
    Job::attached(&format!("{CLASSES}{code}"))
}

fn report(job: &Job, flags: &str) -> Value {
    run(&format!("holders {} --json {flags}", job.pid)).json()
}

/// Each row's MiB and paths.
fn rows(job: &Job) -> Value {
    let report = report(job, "");
    assert!(report["partial"].is_null(), "{report}");
    let row = |holder: &Value| json!([holder["bytes"].as_u64().unwrap() / MIB, holder["paths"]]);
    report["holders"].as_array().unwrap().iter().map(row).collect()
}

const THREE_LISTS: &str = "nets = [Net(weight=Tensor(40 * MIB), bias=Tensor(10 * MIB)) for _ in range(2)]\n\
    optimizers = [Adam(params=list(vars(net).values()), state=Tensor(100 * MIB)) for net in nets]\n\
    schedulers = [Box(optimizer=optimizer) for optimizer in optimizers]";

#[test]
fn a_row_lists_every_name_that_must_go() {
    within("two-gpus", |_| {
        let mut job = job(THREE_LISTS);
        assert_eq!(rows(&job), json!([[300, ["nets", "optimizers", "schedulers[*].optimizer"]]]));
        job.run("del nets, optimizers, schedulers[1]");
        assert_eq!(rows(&job), json!([[150, ["schedulers[0].optimizer"]]]));
        job.run("del schedulers");
        assert_eq!(run(&format!("holders {}", job.pid)).ok(), format!("{} has no live memory.\n", job.pid));
    });
}

#[test]
fn paths_are_those_that_the_author_wrote() {
    within("two-gpus", |_| {
        let mut job =
            job("pipeline = Box(unet=Net(weight=Tensor(90 * MIB)), vae=Net(weight=Tensor(80 * MIB)))");
        job.run(
            "def train():\n  losses = [Tensor(35 * MIB), Tensor(35 * MIB)]; ready.set(); time.sleep(3600)\n\
             ready = threading.Event(); threading.Thread(target=train, daemon=True).start(); ready.wait()\n\
             Out = _oh = {number: Tensor(60 * MIB if number == 12 else 512) for number in range(20)}\n\
             def step():\n  x = Tensor(50 * MIB); 1 / 0\n\
             try: step()\nexcept ZeroDivisionError: sys.last_traceback = sys.exc_info()[2]\n\
             hook = (lambda kept: lambda: kept)(Tensor(45 * MIB))\n\
             class Registry: cache = {'a': Tensor(40 * MIB)}\n\
             def batches(big): yield\n\
             loader = batches(Tensor(30 * MIB))\n\
             threading.leak = Tensor(20 * MIB); first = second = [Tensor(10 * MIB)]",
        );
        let expected = json!([
            [90, ["pipeline.unet"]],
            [80, ["pipeline.vae"]],
            [70, ["train() local \"losses\""]],
            [60, ["Out[12]"]],
            [50, ["sys.last_traceback → step() local \"x\""]],
            [45, ["hook → <lambda>() closure \"kept\""]],
            [40, ["Registry.cache['a']"]],
            [30, ["loader → batches() local \"big\""]],
            [20, ["threading.leak"]],
            [10, ["first", "second"]],
        ]);
        assert_eq!(json!(rows(&job).as_array().unwrap()[..10]), expected);
        assert_eq!(job.run("len(Out), bool(sys.last_traceback)"), json!([20, true]));
    });
}

#[test]
fn views_garbage_and_the_unnamed_are_pointed_out() {
    within("two-gpus", |_| {
        let job = job("import gc; gc.disable(); row = Tensor(MIB, viewing=Tensor(100 * MIB))\n\
             cycle = Box(tensor=Tensor(50 * MIB)); cycle.me = cycle; del cycle\n\
             torch.cuda._allocate(32 * MIB, 0); torch.cuda._allocate(7 * MIB, 0)");
        let said = run(&format!("holders {}", job.pid)).ok();
        for words in [
            "100 MiB  row",
            "100 MiB is pinned by views",
            "32 MiB  is unnamed: probably cuBLAS",
            "57 MiB  is unnamed",
            "--garbage",
        ] {
            assert!(said.contains(words), "{said}");
        }
        let found = report(&job, "--garbage");
        assert_eq!(
            json!([found["live"], found["named"], found["garbage"]]),
            json!([189 * MIB, 100 * MIB, 50 * MIB])
        );
    });
}

#[test]
fn none_of_the_jobs_code_is_run() {
    within("two-gpus", |_| {
        let mut job = job("ran = []\n\
             def trap(name): return lambda *_: ran.append(name) or 1\n\
             names = 'repr str len iter eq hash bool getattr getattribute getitem contains instancecheck subclasscheck'.split()\n\
             traps = lambda: {f'__{name}__': trap(name) for name in names}\n\
             Meta = type('Meta', (type,), traps())\n\
             extras = dict(traps(), __class__=property(trap('class')), __dict__=property(trap('dict')), items=trap('items'), grad=property(trap('grad')))\n\
             kinds = [Meta('Trap', (base,), dict(extras)) for base in (object, dict, list, type(sys))]\n\
             plain, table, row = (kind() for kind in kinds[:3]); sys.modules['trap'] = kinds[3]('trap')\n\
             object.__setattr__(plain, 'x', Tensor(3 * MIB)); dict.update(table, {plain: Tensor(2 * MIB)}); list.append(row, Tensor(MIB))\n\
             many = [kinds[0]() for _ in range(50)]; ran.clear()");
        assert_eq!(report(&job, "--garbage")["named"], 6 * MIB);
        assert_eq!(job.run("ran"), json!([]));
    });
}

#[test]
fn a_local_that_is_deleted_after_a_walk_is_freed() {
    within("two-gpus", |_| {
        let mut job = job("ready, go, done = (threading.Event() for _ in range(3))\n\
             def work():\n  x = Tensor(8 * MIB); ready.set(); go.wait(); del x; done.set(); time.sleep(3600)\n\
             threading.Thread(target=work, daemon=True).start(); ready.wait()");
        assert_eq!(rows(&job), json!([[8, ["work() local \"x\""]]]));
        assert_eq!(job.run("go.set(); done.wait(); torch.cuda._sum(0, 'allocated_size')"), 0);
    });
}

#[test]
fn a_tuple_under_construction_survives_a_search_for_garbage() {
    within("two-gpus", |_| {
        let mut job = job("kept = Tensor(MIB); errors, built = [], [0]; sys.setswitchinterval(1e-5)\n\
             def build():\n  while True:\n    try: tuple([number] for number in range(3000)); built[0] += 1\n    \
             except SystemError as error: errors.append(str(error))\n\
             threading.Thread(target=build, daemon=True).start()");
        for _ in 0..5 {
            assert_eq!(report(&job, "--garbage")["named"], MIB);
        }
        assert_eq!(job.run("errors, built[0] > 0"), json!([[], true]));
    });
}

#[test]
fn an_answer_that_ran_out_of_time_says_so() {
    within("two-gpus", |_| {
        let job = job("first = Tensor(MIB); chain = None\nfor _ in range(2_000_000): chain = [chain]");
        let found = wait_for(|| {
            Some(run(&format!("holders {} --json --timeout 2", job.pid))).filter(|ran| ran.code == 0)
        })
        .json();
        assert!(found["partial"].is_string() && found["named"] == MIB, "{found}");
    });
}

#[test]
fn a_job_with_no_agent_is_told_why() {
    within("two-gpus", |_| {
        let plain = Job::plain("kept = Tensor(MIB)");
        run(&format!("holders {}", plain.pid)).fails(1, &["not attached", "vramscope run"]);
        let (rust, _) = Job::example(&[]);
        run(&format!("holders {}", rust.pid)).fails(1, &["no Python agent"]);
    });
}

#[test]
fn the_details_lead_to_w_and_rows_expand() {
    within("two-gpus", |_| {
        let _job = job(&format!("{THREE_LISTS}\nglobals()['odd\\x1b[2J'] = Tensor(400 * MIB)"));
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
fn every_route_from_one_root_is_listed_and_an_odd_class_spoils_nothing() {
    within("two-gpus", |_| {
        let job = job(
            "trainer = Box(history=[Tensor(9 * MIB)]); trainer.logger = Box(buffer=trainer.history, trainer=trainer)\n\
             class Slotted: __slots__ = ('x',)\nclass Odd(Box): get = Slotted.x\nodd = Odd(tensor=Tensor(MIB))",
        );
        assert_eq!(
            rows(&job),
            json!([[9, ["trainer.history", "trainer.logger.buffer"]], [1, ["odd.tensor"]]])
        );
    });
}

#[test]
fn a_global_that_is_deleted_during_a_walk_is_freed_at_once() {
    within("two-gpus", |_| {
        let mut job = job("chain = None\nfor _ in range(300_000): chain = [chain]\nx = Tensor(8 * MIB)");
        let mut asking =
            vramscope(&format!("holders {}", job.pid)).stdout(std::process::Stdio::null()).spawn().unwrap();
        job.run("import traceback\nnames = lambda: {each.f_code.co_name for top in sys._current_frames().values() for each, _ in traceback.walk_stack(top)}");
        job.run("while 'enter' not in names(): time.sleep(0.001)");
        assert_eq!(job.run("del x; torch.cuda._sum(0, 'allocated_size')"), 0);
        assert!(asking.wait().unwrap().success());
    });
}

/// A job with a thread that stays inside `statement`, with the interpreter's lock released, until `go()`.
/// `reads` lists the fields of a tensor that were read meanwhile.
fn stuck_in(statement: &str) -> Job {
    job(&format!(
        "import os; out, into = os.pipe(); reads = []; field = lambda name: property(lambda _: reads.append(name), os.read)\n\
         torch.TensorBase.grad, torch.TensorBase.grad_fn = field('grad'), field('grad_fn')\n\
         Tensor.__index__ = lambda _: entered.set() or out; Tensor.add_ = Tensor.get = staticmethod(os.read)\n\
         torch.TensorBase.is_leaf = property(lambda _: reads.append('is_leaf'))\n\
         x = queue_ = Tensor(MIB); entered = threading.Event(); sys.setswitchinterval(100)\n\
         def work():\n  {statement}\n\
         thread = threading.Thread(target=work); thread.start(); entered.wait()\n\
         def go(): os.write(into, b'x'); thread.join()"
    ))
}

#[test]
fn a_field_is_not_read_while_another_thread_changes_it() {
    within("two-gpus", |_| {
        for (statement, field) in
            [("x.grad = 1", "is_leaf"), ("setattr(x, 'grad', 1)", "is_leaf"), ("x.add_(x, 1)", "grad_fn")]
        {
            let mut job = stuck_in(statement);
            let asked = format!("holders {} --json --timeout 2", job.pid);
            let found = wait_for(|| Some(run(&asked)).filter(|ran| ran.code == 0)).json();
            assert!(found["partial"].is_string(), "{statement}: {found}");
            assert_eq!(job.run(&format!("'{field}' in reads")), false, "{statement}");
            job.run("go()");
            assert_eq!(rows(&job), json!([[1, ["x", "queue_"]]]));
            assert_eq!(job.run(&format!("'{field}' in reads")), true, "{statement}");
        }
    });
}

#[test]
fn a_thread_that_only_waits_does_not_hold_up_a_walk() {
    within("two-gpus", |_| {
        let job = stuck_in("setattr(thread, 'note', 1)\n  queue_.get(x, 1)");
        assert_eq!(rows(&job), json!([[1, ["x", "queue_"]]]));
    });
}

#[test]
fn a_lazy_clone_is_not_copied() {
    within("two-gpus", |_| {
        let mut job = job(
            "x = Tensor(8 * MIB); y = torch._lazy_clone(x); bare = torch._lazy_clone(x).untyped_storage()",
        );
        assert_eq!(rows(&job), json!([[8, ["x", "y", "bare"]]]));
        assert_eq!(job.run("torch.cuda._sum(0, 'allocated_size')"), 8 * MIB);
    });
}

/// A job whose walks last for as long as they are allowed to.
fn slow_to_walk() -> Job {
    job("from meddling import *; kept = Tensor(8 * MIB); hold_up_walks()")
}

#[track_caller]
fn until_walking(job: &mut Job, is_walking: bool) {
    wait_until(|| job.run("agent_is_in('explain')") == is_walking);
}

#[test]
fn a_walk_stops_when_its_asker_is_interrupted_or_killed() {
    within("two-gpus", |_| {
        let mut job = slow_to_walk();
        for ending in [Signal::INT, Signal::KILL] {
            let mut asker = vramscope(&format!("holders {} --timeout 600", job.pid)).spawn().unwrap();
            until_walking(&mut job, true);
            signal(asker.id(), ending);
            asker.wait().unwrap();
            until_walking(&mut job, false);
        }
    });
}

#[test]
fn a_walk_stops_when_the_screen_stops_waiting() {
    within("two-gpus", |_| {
        let mut job = slow_to_walk();
        let mut terminal = Terminal::open("--timeout 600");
        terminal.shows("attached");
        terminal.press("w");
        until_walking(&mut job, true);
        terminal.press("n");
        until_walking(&mut job, false);
        assert!(terminal.child.try_wait().unwrap().is_none());
    });
}

#[test]
fn figures_stay_fresh_during_a_walk() {
    within("two-gpus", |_| {
        let mut job = slow_to_walk();
        let mut asker = vramscope(&format!("holders {} --timeout 600", job.pid)).spawn().unwrap();
        until_walking(&mut job, true);
        job.run("more = Tensor(16 * MIB)");
        entry_when(job.pid, |entry| {
            entry["memory"]["live"] == 24 * MIB && entry["memory"]["other"] == CONTEXT
        });
        assert_eq!(job.run("beats(2); agent_is_in('explain')"), true);
        asker.kill().unwrap();
        asker.wait().unwrap();
    });
}

#[test]
fn any_name_survives_the_reply() {
    within("two-gpus", |_| {
        let job = job(r#"globals()['a"b\\c é😀'] = Tensor(MIB)"#);
        assert_eq!(rows(&job), json!([[1, ["a\"b\\c é😀"]]]));
    });
}
