//! What the new thread runs on x86-64. `payload` says what it does, and `aarch64::code` does the same.
#![allow(unsafe_code)]

use super::super::table;

/// The room for the code, which is protected apart from the table.
pub const PAGE: u64 = 4096;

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

    cmp qword ptr [rbx + {library_length}], 0
    je 26f
    mov eax, {memfd_create}
    lea rdi, [rip + 27f]
    mov esi, {close_on_exec}
    syscall
    test eax, eax
    js 26f
    mov r12d, eax
    mov edi, eax
    mov eax, {write}
    mov rsi, [rbx + {library}]
    add rsi, rbx
    mov rdx, [rbx + {library_length}]
    syscall
    cmp rax, rdx                            // Half a library would crash the loader.
    jne 25f
    mov eax, r12d
    lea rdi, [rbx + {path_end}]
    mov ecx, 10
24: xor edx, edx                            // The descriptor's digits, from the last.
    div ecx
    add edx, 48
    dec rdi
    mov [rdi], dl
    test eax, eax
    jnz 24b
    lea rdi, [rbx + {path}]
    mov esi, {bind_now}
    call [rbx + {dlopen}]                   // The library starts itself.
25: mov eax, {close}
    mov edi, r12d
    syscall

26: mov r15d, {no_python}                   // The state to report.
    cmp qword ptr [rbx + {functions} + 8 * 2], 0
    je 6f
    mov r15d, {not_running}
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
    lea rdi, [rbx + {source}]               // The source.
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
27: .asciz "vramscope-native"
9:  .quad 1, 0                              // One second.
    .org vramscope_thread + {page}
    .popsection
    "#,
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

// SAFETY: the assembly above defines it as one page of constant bytes.
unsafe extern "C" {
    #[link_name = "vramscope_thread"]
    pub safe static CODE: [u8; PAGE as usize];
}
