//! Has room made for a request that was refused, in a job that shares. `vramscope for-job room` asks the neighbours.
//!
//! This decides only when to ask, and for how long: a job's own cache goes first, and a program that fails on
//! purpose must stay quick.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use crate::layout::{Field, HAS_ROOM, PERIOD_MS};
use crate::ledger::Ledger;
use crate::requests::Handle;
use crate::{book, helper, sys};

/// These answer a refusal by emptying their own cache, and try again from another place in their code.
const RETRYING: [&str; 2] = ["/libc10_cuda", "/cupy_backends/"];
/// The driver sends each request this often before its caller hears of the refusal.
const DRIVER_TRIES: usize = 2;
/// What is asked for beyond a request that was refused although there seemed to be room, or that has no size.
const MARGIN: u64 = 256 << 20;
const MOST_ROUNDS: u64 = 16;
/// The helper may take this much longer than it is told to wait.
const OVERTIME_MS: u64 = 15_000;
/// For this long, a refusal also answers each request that is larger than all that could be had.
const REFUSAL_HOLDS_MS: u64 = 50;
/// The same for a search that manages without. Tries of an allocator that are this close are in a row.
const SEARCH_MS: u64 = 1_000;
/// Time that was waited in vain is taken off the next waits, and is forgiven this many times more slowly.
const FORGIVING: u64 = 10;

static IS_ASKING: AtomicBool = AtomicBool::new(false);
/// When all that was waited in vain will have been forgiven.
static FORGIVEN_MS: AtomicU64 = AtomicU64::new(0);

/// `send_again` returns whether the request has been served.
pub fn make_room(
    ledger: Ledger,
    descriptor: i32,
    wanted: Option<(Handle, u64)>,
    mut send_again: impl FnMut() -> bool,
) {
    let found = book::with(ledger, |book| {
        let Some((parent, bytes)) = wanted else { return Some((book.last_device, MARGIN, true)) };
        let asker = book.asker(ledger, descriptor, parent, bytes, true)?;
        let has = |string, part: &str| sys::after(book.string(string), part.as_bytes()).is_some();
        // On the driver's own pool they have no cache, and do not try again.
        let retries =
            RETRYING.iter().any(|part| has(asker.origin.library, part)) && !has(asker.origin.call, "Async");
        let is_first = asker.way_into_pool.is_some_and(|way| retries && is_first_try(way.signature));
        let may_wait = asker.way_into_pool.is_none_or(|way| !way.is_optional);
        (!is_first).then_some((asker.origin.device, bytes, may_wait))
    });
    let Some((device, bytes, may_wait)) = found.flatten() else { return };
    let is_hopeless = || {
        sys::unix_ms() - ledger.get(Field::RefusedMs) < if may_wait { REFUSAL_HOLDS_MS } else { SEARCH_MS }
            && bytes > ledger.get(Field::MostToBeHad)
    };
    let started = sys::monotonic_ms();
    let debt = FORGIVEN_MS.load(Relaxed).saturating_sub(started) / FORGIVING;
    let deadline = started + if may_wait { ledger.get(Field::LongestWaitMs).saturating_sub(debt) } else { 0 };
    let mut was_second = false;
    while IS_ASKING.swap(true, Acquire) {
        if sys::monotonic_ms() > deadline + OVERTIME_MS {
            return;
        }
        was_second = true;
        sys::sleep_us(1_000);
    }
    // Another thread may have had enough room made for both.
    let is_served = was_second && send_again();
    if !is_served && !is_hopeless() {
        ledger.set(Field::WantedBytes, bytes);
        ledger.set(Field::WaitingSinceMs, sys::unix_ms());
        let mut is_served = false;
        for round in 0..MOST_ROUNDS {
            let wait = deadline.saturating_sub(sys::monotonic_ms());
            // A neighbour may have taken the room in between, so the second round asks for no more.
            let numbers = [device.into(), bytes + round.saturating_sub(1) * MARGIN, wait];
            let has_room = helper::run(ledger, c"room", &numbers, wait + OVERTIME_MS) == Some(HAS_ROOM);
            is_served = send_again();
            if is_served || !has_room {
                break;
            }
        }
        ledger.set(Field::WaitingSinceMs, 0);
        count(ledger, is_served, sys::monotonic_ms() - started);
    }
    IS_ASKING.store(false, Release);
}

/// An allocator's first refusal of all shows where it makes its first tries.
fn is_first_try(signature: usize) -> bool {
    static FIRST: AtomicUsize = AtomicUsize::new(0);
    static IN_A_ROW: AtomicUsize = AtomicUsize::new(0);
    static LAST_MS: AtomicU64 = AtomicU64::new(0);
    let is_first =
        FIRST.compare_exchange(0, signature, Relaxed, Relaxed).err().is_none_or(|first| first == signature);
    let now = sys::monotonic_ms();
    let is_in_a_row = now - LAST_MS.swap(now, Relaxed) < SEARCH_MS && is_first;
    let count = if is_in_a_row { IN_A_ROW.load(Relaxed) + 1 } else { is_first.into() };
    IN_A_ROW.store(count, Relaxed);
    // Were its second try made from the same place, it would otherwise never borrow.
    is_first && count <= DRIVER_TRIES
}

fn count(ledger: Ledger, is_served: bool, waited_ms: u64) {
    ledger.add(if is_served { Field::RoomsMade } else { Field::RoomsRefused }, 1);
    ledger.add(Field::WaitedMs, waited_ms);
    let period = sys::unix_ms() / PERIOD_MS;
    let passed = period - ledger.get(Field::RecentPeriod);
    if passed > 0 {
        ledger.set(Field::EarlierWaitMs, if passed == 1 { ledger.get(Field::RecentWaitMs) } else { 0 });
        ledger.set(Field::RecentWaitMs, 0);
        ledger.set(Field::RecentPeriod, period);
    }
    ledger.add(Field::RecentWaitMs, waited_ms);
    if !is_served {
        FORGIVEN_MS
            .store(FORGIVEN_MS.load(Relaxed).max(sys::monotonic_ms()) + waited_ms * FORGIVING, Relaxed);
    }
}
