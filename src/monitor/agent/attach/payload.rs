//! What is copied into the job: a page of machine code, its arguments, and the agent's source.
//!
//! The new thread takes the interpreter's lock as any extension's thread would, and runs `inject.py`. It
//! leaves the outcome where the monitor can read it, waits a second, and unmaps all of this. It never waits for
//! the monitor. The monitor, for its part, writes nothing here once the thread exists, since the address may be
//! the job's again by then.
//!
//! A collection on that thread would run the job's finalisers there. Turning the collector off would race with the
//! job's own `gc.disable()`, so the thread leaves every setting alone, and lowers the count of new objects meanwhile.
#![allow(unsafe_code)]

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::FileExt;

use super::refusal::Refusal;
use super::target::Target;
use crate::monitor::agent::bundle;
use crate::monitor::text::Text;

pub const PAGE: u64 = 4096;
const INJECT: &str = include_str!("../../../../assets/python/inject.py");
const LOADER: [(&str, &str); 2] = [
    ("loader.py", include_str!("../../../../assets/python/loader.py")),
    ("light_typing.py", include_str!("../../../../assets/python/light_typing.py")),
];

// The second page is a table of words. These are their places, in bytes.
const TOKEN: usize = 0;
const STATE: usize = 8;
const THREAD_ID: usize = 16;
const SIZE: usize = 24;
const SYSTEM_CALL: usize = 32;
const HAS_KNOWN_COLLECTOR: usize = 40;
const FUNCTIONS: usize = 48;
const ANSWER: usize = 256;
const ANSWER_LIMIT: usize = 1024;

/// In the collector's record of its youngest generation, the count follows the list's head and the threshold.
const COUNT: usize = 20;
/// Far more new objects than are made before the agent's `collector` takes over.
const HEADROOM: i32 = 1 << 16;

// The values of STATE, after 0.
const ANSWERED: u64 = 1;
const NOT_RUNNING: u64 = 2;
const RAISED: u64 = 3;

/// What the code below calls, in the order of its table. Every CPython from 3.8 on exports them all.
pub const FROM_LIBC: [&str; 2] = ["pthread_self", "pthread_detach"];
pub const FROM_PYTHON: [&str; 14] = [
    "Py_IsInitialized",
    "PyGILState_Ensure",
    "PyDict_New",
    "PyRun_StringFlags",
    "PyErr_Clear",
    "PyDict_GetItemString",
    "PyBytes_AsString",
    "Py_DecRef",
    "PyGILState_Release",
    "PyThreadState_Get",
    "PyImport_GetModuleDict",
    "PyObject_GC_UnTrack",
    "PyObject_GC_Track",
    "PyDict_SetItemString",
];
pub const FROM_NEWER_PYTHON: &str = "PyThreadState_EnterTracing";

// It is data here, and runs only in the job.
std::arch::global_asm!(
    r#"
    .pushsection .rodata.vramscope_thread, "a"
    .globl vramscope_thread
    .hidden vramscope_thread
vramscope_thread:
    endbr64
    push rbx; push rbp; push r12; push r13; push r14; push r15
    push rax                                // Room for the count of new objects.
    mov rbx, rdi                            // The table.

    mov eax, {prctl}                        // Or it would bear the name of the driver's thread.
    mov edi, {set_name}
    lea rsi, [rip + 7f]
    syscall
    call [rbx + {functions} + 8 * 0]        // pthread_self
    mov rdi, rax
    call [rbx + {functions} + 8 * 1]        // pthread_detach

    mov r15d, {not_running}                 // The state to report.
    call [rbx + {functions} + 8 * 2]        // Py_IsInitialized
    test eax, eax
    jz 6f
    call [rbx + {functions} + 8 * 3]        // PyGILState_Ensure
    mov r12d, eax
    cmp qword ptr [rbx + {functions} + 8 * 16], 0
    je 3f
    call [rbx + {functions} + 8 * 11]       // PyThreadState_Get
    mov rdi, rax
    call [rbx + {functions} + 8 * 16]       // PyThreadState_EnterTracing, which hides us from profilers.
3:  mov r15d, {raised}
    call [rbx + {functions} + 8 * 12]       // PyImport_GetModuleDict
    mov r14, rax
    xor ebp, ebp                            // The youngest generation, if it is found.
    cmp qword ptr [rbx + {has_known_collector}], 0
    je 2f
    mov rdi, r14                            // Tracked anew, an object comes last in that generation's list,
    call [rbx + {functions} + 8 * 13]       // and so points at its head. This allocates nothing.
    mov rdi, r14
    call [rbx + {functions} + 8 * 14]       // PyObject_GC_UnTrack, and then PyObject_GC_Track
    mov rbp, [r14 - 16]
    and rbp, -4
    mov eax, [rbp + {count}]
    mov [rsp], eax
    sub dword ptr [rbp + {count}], {headroom}
2:
    call [rbx + {functions} + 8 * 4]        // PyDict_New, so that the job's `__main__` is left alone.
    mov r13, rax
    test rax, rax
    jz 5f
    mov rdi, r13
    lea rsi, [rip + 22f]
    mov rdx, r14
    call [rbx + {functions} + 8 * 15]       // PyDict_SetItemString
    test eax, eax
    jnz 5f
    lea rdi, [rbx + {page}]                 // The source.
    mov esi, 257                            // Py_file_input
    mov rdx, r13
    mov rcx, r13
    xor r8d, r8d
    call [rbx + {functions} + 8 * 5]        // PyRun_StringFlags
    mov rdi, rax
    test rax, rax
    jz 5f
    call [rbx + {functions} + 8 * 9]        // Py_DecRef
    mov rdi, r13
    lea rsi, [rip + 8f]
    call [rbx + {functions} + 8 * 7]        // PyDict_GetItemString
    mov rdi, rax
    test rax, rax
    jz 5f
    call [rbx + {functions} + 8 * 8]        // PyBytes_AsString
    test rax, rax
    jz 5f
    mov r15d, {answered}
    xor ecx, ecx
4:  mov dl, [rax + rcx]                     // Copy the answer, as far as its end or the limit.
    mov [rbx + {answer} + rcx], dl
    inc ecx
    test dl, dl
    jz 5f
    cmp ecx, {answer_limit}
    jb 4b
5:  call [rbx + {functions} + 8 * 6]        // PyErr_Clear, so that the job never prints an error of ours.
    mov rdi, r13
    call [rbx + {functions} + 8 * 9]        // Py_DecRef, which accepts null.
    test rbp, rbp
    jz 23f
    cmp dword ptr [rbp + {count}], 0        // A collection that the job asked for has reset it.
    jge 23f
    mov eax, [rsp]
    mov [rbp + {count}], eax
23: mov edi, r12d
    call [rbx + {functions} + 8 * 10]       // PyGILState_Release

6:  mov [rbx + {state}], r15
    mov eax, {nanosleep}
    lea rdi, [rip + 9f]
    xor esi, esi
    syscall
    mov eax, {munmap}                       // Code cannot unmap itself and go on, so the C library's
    lea rdi, [rbx - {page}]                 // `syscall; ret` does it, and returns to our caller.
    mov rsi, [rbx + {size}]
    mov rcx, [rbx + {system_call}]
    pop r15; pop r15; pop r14; pop r13; pop r12; pop rbp; pop rbx
    jmp rcx

7:  .asciz "vramscope"
8:  .asciz "answer"
22: .asciz "MODULES"
9:  .quad 1, 0                              // One second.
    .org vramscope_thread + {page}
    .popsection
    "#,
    prctl = const libc::SYS_prctl,
    set_name = const libc::PR_SET_NAME,
    nanosleep = const libc::SYS_nanosleep,
    munmap = const libc::SYS_munmap,
    page = const PAGE,
    state = const STATE,
    size = const SIZE,
    system_call = const SYSTEM_CALL,
    has_known_collector = const HAS_KNOWN_COLLECTOR,
    count = const COUNT,
    headroom = const HEADROOM,
    functions = const FUNCTIONS,
    answer = const ANSWER,
    answer_limit = const ANSWER_LIMIT,
    answered = const ANSWERED,
    not_running = const NOT_RUNNING,
    raised = const RAISED,
);

// SAFETY: the assembly above defines it as one page of constant bytes.
unsafe extern "C" {
    #[link_name = "vramscope_thread"]
    safe static CODE: [u8; PAGE as usize];
}

pub struct Payload {
    bytes: Vec<u8>,
    /// Tells our mapping from whatever the job has put in its place.
    token: u64,
}

impl Payload {
    pub fn new(target: &Target) -> Self {
        // As far as strings and objects go, JSON is Python.
        let files = bundle::package().chain(LOADER.map(|(name, text)| (name.into(), text.into())));
        let files: serde_json::Map<_, _> = files.map(|(name, text)| (name, text.into())).collect();
        let source = format!("FILES = {}\n{INJECT}\0", serde_json::Value::from(files));

        let token = RandomState::new().hash_one(());
        let size = 2 * PAGE + source.len() as u64;
        let table = [token, 0, 0, size, target.system_call, target.has_known_collector.into()]
            .into_iter()
            .chain(target.functions.iter().copied());
        let mut bytes: Vec<u8> = CODE.into_iter().chain(table.flat_map(u64::to_le_bytes)).collect();
        bytes.resize(2 * PAGE as usize, 0);
        bytes.extend(source.as_bytes());
        Self { bytes, token }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// For `pthread_create`: where to put the thread's id, where it starts, and its argument.
    pub fn thread_arguments(mapping: u64) -> (u64, u64, u64) {
        (mapping + PAGE + THREAD_ID as u64, mapping, mapping + PAGE)
    }

    /// `None` while the thread is at work. If it has gone unheard, only the channel can tell, and this is `Ok`.
    pub fn outcome(&self, memory: &File, mapping: u64) -> Option<Result<(), Refusal>> {
        let read =
            |place: usize, bytes: &mut [u8]| memory.read_exact_at(bytes, mapping + PAGE + place as u64).ok();
        let word = |place: usize| {
            let mut bytes = [0; 8];
            read(place, &mut bytes).map(|()| u64::from_le_bytes(bytes))
        };
        let (state, mut answer) = (word(STATE), [0; ANSWER_LIMIT]);
        read(ANSWER, &mut answer);
        let answer = answer.split(|&byte| byte == 0).next().unwrap_or_default();
        // The letters are those of `inject.py`.
        Some(match (state.filter(|_| word(TOKEN) == Some(self.token)), answer) {
            (Some(0), _) => return None,
            (Some(NOT_RUNNING), _) | (Some(ANSWERED), b"E") => Err(Refusal::Exiting),
            (Some(RAISED), _) => Err(Refusal::Raised),
            (Some(ANSWERED), b"N") => Err(Refusal::NoFramework),
            (Some(ANSWERED), [b'F', setting @ ..]) => Err(Refusal::Forbidden(Text::from_bytes(setting))),
            (Some(ANSWERED), [_, why @ ..]) => Err(Refusal::Agent(Text::from_bytes(why))),
            _ => Ok(()),
        })
    }
}
