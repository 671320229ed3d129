//! What the new thread runs on 64-bit Arm. `payload` says what it does, and `x86_64::code` does the same.
#![allow(unsafe_code)]

use super::super::table;

/// The room for the code, which is protected apart from the table. It is a multiple of every kernel's page.
pub const PAGE: u64 = 64 << 10;
const LENGTH: usize = 1024;

// It is data here, and runs only in the job.
std::arch::global_asm!(
    r#"
    .macro call_function place
    ldr x16, [x19, {functions} + 8 * \place]
    blr x16
    .endm

    .pushsection .rodata.vramscope_thread, "a"
    .balign 8
    .globl vramscope_thread
    .hidden vramscope_thread
vramscope_thread:
    bti c
    stp x29, x30, [sp, -80]!
    mov x29, sp
    stp x19, x20, [sp, 16]
    stp x21, x22, [sp, 32]
    stp x23, x24, [sp, 48]
    str x25, [sp, 64]
    mov x19, x0                             // The table.

    mov x8, {prctl}                         // Or it would bear the name of the driver's thread.
    mov x0, {set_name}
    adr x1, 7f
    svc 0
    call_function 0                         // pthread_self
    call_function 1                         // pthread_detach

    ldr x21, [x19, {library_length}]
    cbz x21, 26f
    mov x8, {memfd_create}
    adr x0, 27f
    mov x1, {close_on_exec}
    svc 0
    tbnz x0, 63, 26f
    mov x23, x0
    mov x8, {write}
    ldr x1, [x19, {library}]
    add x1, x1, x19
    mov x2, x21
    svc 0
    cmp x0, x21                             // Half a library would crash the loader.
    b.ne 25f
    mov x9, x23
    add x10, x19, {path_end}
    mov x11, 10
24: udiv x12, x9, x11                       // The descriptor's digits, from the last.
    msub x13, x12, x11, x9
    add x13, x13, 48
    strb w13, [x10, -1]!
    mov x9, x12
    cbnz x9, 24b
    add x0, x19, {path}
    mov w1, {bind_now}
    ldr x16, [x19, {dlopen}]
    blr x16                                 // The library starts itself.
25: mov x8, {close}
    mov x0, x23
    svc 0

26: mov x24, {no_python}                    // The state to report.
    ldr x9, [x19, {functions} + 8 * 2]
    cbz x9, 6f
    mov x24, {not_running}
    call_function 2                         // Py_IsInitialized
    cbz w0, 6f
    call_function 3                         // PyGILState_Ensure
    mov w23, w0
    ldr x9, [x19, {functions} + 8 * 16]
    cbz x9, 3f
    call_function 11                        // PyThreadState_Get
    call_function 16                        // PyThreadState_EnterTracing, which hides us from profilers.
3:  mov x24, {raised}
    call_function 12                        // PyImport_GetModuleDict
    mov x22, x0
    mov x20, 0                              // The youngest generation, if it is found.
    ldr x9, [x19, {has_known_collector}]
    cbz x9, 2f
    call_function 13                        // Tracked anew, an object comes last in that generation's list,
    mov x0, x22                             // and so points at its head. This allocates nothing.
    call_function 14                        // PyObject_GC_UnTrack, and then PyObject_GC_Track
    ldur x20, [x22, -16]
    and x20, x20, -4
    ldr w25, [x20, {count}]                 // The count of new objects.
    sub w9, w25, {headroom}
    str w9, [x20, {count}]
2:  call_function 4                         // PyDict_New, so that the job's `__main__` is left alone.
    mov x21, x0
    cbz x0, 5f
    adr x1, 22f
    mov x2, x22
    call_function 15                        // PyDict_SetItemString
    cbnz w0, 5f
    add x0, x19, {source}
    mov w1, 257                             // Py_file_input
    mov x2, x21
    mov x3, x21
    mov x4, 0
    call_function 5                         // PyRun_StringFlags
    cbz x0, 5f
    call_function 9                         // Py_DecRef
    mov x0, x21
    adr x1, 8f
    call_function 7                         // PyDict_GetItemString
    cbz x0, 5f
    call_function 8                         // PyBytes_AsString
    cbz x0, 5f
    mov x24, {answered}
    add x10, x19, {answer}
    mov x11, 0
4:  ldrb w9, [x0, x11]                      // Copy the answer, as far as its end or the limit.
    strb w9, [x10, x11]
    add x11, x11, 1
    cbz w9, 5f
    cmp x11, {answer_limit}
    b.lo 4b
5:  call_function 6                         // PyErr_Clear, so that the job never prints an error of ours.
    mov x0, x21
    call_function 9                         // Py_DecRef, which accepts null.
    cbz x20, 23f
    ldr w9, [x20, {count}]
    tbz w9, 31, 23f                         // A collection that the job asked for has reset it.
    str w25, [x20, {count}]
23: mov w0, w23
    call_function 10                        // PyGILState_Release

6:  add x9, x19, {state}
    stlr x24, [x9]                          // Whoever sees this sees the answer.
    mov x8, {nanosleep}
    adr x0, 9f
    mov x1, 0
    svc 0
    mov x8, {munmap}                        // Code cannot unmap itself and go on, so the C library's
    sub x0, x19, {page}                     // `svc; ret` does it, and returns to our caller.
    ldr x1, [x19, {size}]
    ldr x9, [x19, {system_call}]
    ldr x25, [sp, 64]
    ldp x23, x24, [sp, 48]
    ldp x21, x22, [sp, 32]
    ldp x19, x20, [sp, 16]
    ldp x29, x30, [sp], 80
    ret x9                                  // Under BTI, only a return may go to the middle of a function.

    .balign 8
9:  .quad 1, 0                              // One second.
7:  .asciz "vramscope"
8:  .asciz "answer"
22: .asciz "MODULES"
    .balign 4
27: .asciz "vramscope-native"
    .org vramscope_thread + {length}
    .popsection
    .purgem call_function
    "#,
    length = const LENGTH,
    prctl = const libc::SYS_prctl,
    set_name = const libc::PR_SET_NAME,
    nanosleep = const libc::SYS_nanosleep,
    munmap = const libc::SYS_munmap,
    page = const PAGE,
    source = const table::LENGTH,
    state = const table::STATE,
    size = const table::SIZE,
    system_call = const table::SYSTEM_CALL,
    has_known_collector = const table::HAS_KNOWN_COLLECTOR,
    count = const table::COUNT,
    headroom = const table::HEADROOM,
    functions = const table::FUNCTIONS,
    answer = const table::ANSWER,
    answer_limit = const table::ANSWER_LIMIT,
    answered = const table::ANSWERED,
    not_running = const table::NOT_RUNNING,
    raised = const table::RAISED,
    no_python = const table::NO_PYTHON,
    library = const table::LIBRARY,
    library_length = const table::LIBRARY_LENGTH,
    dlopen = const table::DLOPEN,
    path = const table::PATH,
    path_end = const table::PATH_END,
    memfd_create = const libc::SYS_memfd_create,
    close_on_exec = const libc::MFD_CLOEXEC,
    write = const libc::SYS_write,
    close = const libc::SYS_close,
    bind_now = const libc::RTLD_NOW,
);

// SAFETY: the assembly above defines it as that many constant bytes.
unsafe extern "C" {
    #[link_name = "vramscope_thread"]
    pub safe static CODE: [u8; LENGTH];
}
