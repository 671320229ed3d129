//! Has a sharing job's neighbours make room for a request of its that was refused. `model::sharing` decides each move.
//!
//! Both sides have agreed by sharing, so nobody is asked for a yes. A neighbour gets the usual empty-cache request,
//! under all of its rules, and nothing else.

use std::time::{Duration, Instant};

use super::refusal::{Refusal, check_askable};
use crate::channel::mailbox::Ask;
use crate::monitor::channel::ledger::Ledger;
use crate::monitor::channel::mailbox;
use crate::monitor::channel::replies::Emptied;
use crate::monitor::model::sharing::{Borrower, Move, Neighbour, Situation};
use crate::monitor::model::{Look, Watch};
use crate::monitor::sample::ledger::Waiting;
use crate::monitor::sample::{Pid, Process};
use crate::monitor::source::local::sharers::Sharers;
use crate::monitor::units::Bytes;

/// A lender may have to wait for its kernels, or for a graph capture to end.
const LEAST_TIMEOUT: Duration = Duration::from_secs(2);
const MOST_TIMEOUT: Duration = Duration::from_secs(5);
/// Each look costs the neighbours a little, so they become rarer as a wait goes on.
const FIRST_POLL: Duration = Duration::from_millis(2);
const LAST_POLL: Duration = Duration::from_millis(50);

/// Whether there is room now. If not, the job's ledger says why.
pub fn make_room(job: Process, ledger: &Ledger, device: usize, bytes: Bytes, wait: Duration) -> bool {
    let refusal = try_to(job, ledger, device, bytes, wait).err();
    refusal.inspect(|(text, most)| _ = ledger.note_refusal(text, *most)).is_none()
}

/// The error has the reason, and the largest request that could have been served.
fn try_to(
    job: Process,
    ledger: &Ledger,
    device: usize,
    bytes: Bytes,
    wait: Duration,
) -> Result<(), (String, Bytes)> {
    let (started, unasked) =
        (Instant::now(), |why: String| (format!("nobody was asked; {why}"), Bytes::ZERO));
    let now_ms = || started.elapsed().as_millis() as u64;
    let own = ledger.read().map_err(|error| unasked(error.to_string()))?;
    let since_ms =
        own.sharing.and_then(|it| it.waiting).ok_or_else(|| unasked("it is not waiting".into()))?.since_ms;
    let held = own.sites.iter().filter(|site| site.device == device).map(|site| site.bytes).sum();
    let mut borrower = Borrower::new(job.pid, Waiting { since_ms, bytes }, wait.as_millis() as u64);
    let mut sharers =
        Sharers::start(job, own.devices.get(device).and_then(Option::as_ref)).map_err(unasked)?;
    loop {
        let look = Look::with(Watch::default().observe(sharers.sample()), Vec::new());
        let model = &look.model;
        let memory =
            model.sample.gpus[0].memory.ok_or_else(|| unasked("the driver gives no figures".into()))?;
        let neighbours = model.rows.iter().filter_map(|row| Neighbour::of(model, row)).collect();
        let situation =
            Situation { free: memory.free, total: memory.used + memory.free, own: held, neighbours };
        match borrower.next_move(now_ms(), &situation) {
            Move::Retry => return Ok(()),
            Move::Ask(pid) => {
                let answer = empty(
                    &look,
                    pid,
                    wait.saturating_sub(started.elapsed()).clamp(LEAST_TIMEOUT, MOST_TIMEOUT),
                );
                borrower.hear(now_ms(), pid, answer.map_err(|why| why.advice(&[pid]).to_string().into()));
            }
            Move::Wait => std::thread::sleep((started.elapsed() / 20).clamp(FIRST_POLL, LAST_POLL)),
            Move::GiveUp(why) => {
                return Err((borrower.explain(now_ms(), why, &situation), situation.most_to_be_had(why)));
            }
        }
    }
}

fn empty(look: &Look, pid: Pid, timeout: Duration) -> Result<Bytes, Refusal> {
    let job = look.model.sample.process(pid).ok_or(Refusal::Exited)?;
    check_askable(look, job)?;
    let releasing = job.channels.iter().filter(|channel| channel.pools.iter().any(|pool| pool.can_release));
    let ask = |descriptor| mailbox::ask::<Emptied>(job, descriptor, Ask::EmptyCache, 0, timeout, || true);
    releasing.map(|channel| Ok(ask(channel.descriptor)?.returned.unwrap_or_default())).sum()
}
