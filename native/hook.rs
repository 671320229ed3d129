//! The function that libcuda calls in place of `ioctl`. The driver gets the kernel's own answer and `errno`.
#![allow(unsafe_code)]

use core::ffi::c_int;

use crate::layout::Field;
use crate::ledger::Ledger;
use crate::memory::Memory;
use crate::requests::{self, Event, Request};
use crate::{book, failure, sharing, slot, sys};

pub extern "C" fn ioctl(descriptor: c_int, code: usize, argument: usize) -> c_int {
    let next = slot::next();
    match Request::of(code as u32, argument).and_then(|request| Some((request, Ledger::own()?))) {
        Some((request, ledger)) => watch(ledger, descriptor, request, &|| next(descriptor, code, argument)),
        None => next(descriptor, code, argument),
    }
}

struct Answer {
    result: c_int,
    errno: c_int,
    event: Option<Event>,
}

#[inline(never)]
fn watch(ledger: Ledger, descriptor: c_int, request: Request, pass_on: &dyn Fn() -> c_int) -> c_int {
    let errno_before = sys::errno();
    let send = || {
        sys::set_errno(errno_before);
        let (result, errno) = (pass_on(), sys::errno());
        Answer { result, errno, event: (result == 0).then(|| request.event()).flatten() }
    };
    let mut original = [0; requests::LONGEST];
    let is_sharing = ledger.get(Field::IsSharing) == 1
        && Memory::new()
            .bytes(request.address, request.length)
            .map(|it| sys::copy(&mut original, it))
            .is_some();
    let mut answer = send();
    if let Some(Event::Refused(wanted)) = answer.event.filter(|_| is_sharing) {
        sharing::make_room(ledger, descriptor, wanted, || {
            // SAFETY: the kernel has just written its answer there. After a refusal it changes nothing else.
            sys::copy(
                unsafe { core::slice::from_raw_parts_mut(request.address as *mut u8, request.length) },
                &original,
            );
            answer = send();
            !matches!(answer.event, Some(Event::Refused(_)))
        });
    }
    answer.event.and_then(|event| count(ledger, descriptor, event));
    sys::set_errno(answer.errno);
    answer.result
}

fn count(ledger: Ledger, descriptor: c_int, event: Event) -> Option<()> {
    book::with(ledger, |book| match event {
        Event::Allocated { parent, block, bytes } => {
            failure::forget(ledger);
            let asker = book.asker(ledger, descriptor, parent, bytes, false)?;
            book.allocated(ledger, asker, block, bytes)
        }
        Event::Freed(handle) => {
            book.freed(ledger, handle);
            Some(())
        }
        Event::Refused(wanted) => {
            let (parent, bytes) = wanted?;
            let asker = book.asker(ledger, descriptor, parent, bytes, true)?;
            failure::note(ledger, book, asker, bytes)
        }
    })?
}
