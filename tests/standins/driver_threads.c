/* The two threads that the real CUDA driver keeps in `poll`, for the tests of attaching. Only x86-64.
 *
 * They are fussier than the real ones: each holds known values in its registers, its red zone, its
 * signal mask and its alternate stack while it waits, and reports whatever has changed.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { REGISTERS = 1, VECTORS = 2, ROUNDING = 4, MASK = 8, ALTERNATE_STACK = 16, RED_ZONE = 32, RESULT = 64 };
enum { TOWARDS_ZERO = 0x7f80 };

typedef struct { const char *name; int timeout_ms, question[2], answer[2]; char stack[1 << 16]; } Thread;
static Thread threads[] = {{.name = "cuda00001400006", .timeout_ms = -1}, {.name = "cuda-EvtHandlr", .timeout_ms = 100}};

static long poll_and_check(struct pollfd *wanted, long timeout_ms, int *damage) {
    struct { uint64_t vector[4], after[4], words[6]; uint32_t rounding; } s = {{1, 2, 3, 4}, {0}, {0}, TOWARDS_ZERO};
    long result = 7;
    __asm__ volatile(
        "sub $128, %%rsp; vmovdqu (%%rbx), %%ymm15; ldmxcsr 112(%%rbx); movq $16, -128(%%rsp)\n"
        "mov $11, %%r8; mov $12, %%r9; mov $13, %%r10; mov $14, %%r12; mov $15, %%r15\n"
        "syscall\n"
        "mov %%r8, 64(%%rbx); mov %%r9, 72(%%rbx); mov %%r10, 80(%%rbx); mov %%r12, 88(%%rbx); mov %%r15, 96(%%rbx)\n"
        "mov -128(%%rsp), %%r8; mov %%r8, 104(%%rbx); vmovdqu %%ymm15, 32(%%rbx); stmxcsr 112(%%rbx); add $128, %%rsp"
        : "+a"(result)
        : "b"(&s), "D"(wanted), "S"(1L), "d"(timeout_ms)
        : "rcx", "r8", "r9", "r10", "r11", "r12", "r15", "xmm15", "memory", "cc");
    for (int i = 0; i < 5; i++) *damage |= s.words[i] != 11u + i ? REGISTERS : 0;
    *damage |= s.words[5] != 16 ? RED_ZONE : 0;
    *damage |= memcmp(s.vector, s.after, sizeof s.vector) ? VECTORS : 0;
    *damage |= s.rounding != TOWARDS_ZERO ? ROUNDING : 0;
    return result;
}

static void *run(void *argument) {
    Thread *thread = argument;
    sigset_t mask = {0}, now = {0};
    stack_t stack = {.ss_sp = thread->stack, .ss_size = sizeof thread->stack};
    prctl(PR_SET_NAME, thread->name);
    sigaddset(&mask, SIGUSR2);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    sigaltstack(&stack, NULL);
    for (int damage = 0;;) {
        struct pollfd wanted = {.fd = thread->question[0], .events = POLLIN};
        long result = poll_and_check(&wanted, thread->timeout_ms, &damage);
        pthread_sigmask(SIG_SETMASK, NULL, &now);
        sigaltstack(NULL, &stack);
        damage |= memcmp(&mask, &now, 8) ? MASK : 0;
        damage |= stack.ss_sp != thread->stack || stack.ss_flags ? ALTERNATE_STACK : 0;
        damage |= result != 1 && result != -EINTR && (result || thread->timeout_ms < 0) ? RESULT : 0;
        char byte;
        if (result == 1 && (read(wanted.fd, &byte, 1) != 1 || write(thread->answer[1], &damage, sizeof damage) < 0)) return NULL;
    }
}

/* Waits for both threads to be at work, and returns what has ever been found changed. */
int standinThreadDamage(void) {
    int all = 0;
    for (Thread *thread = threads; thread < threads + 2; thread++) {
        int damage = RESULT;
        if (write(thread->question[1], "?", 1) == 1)
            while (read(thread->answer[0], &damage, sizeof damage) < 0 && errno == EINTR) {}
        all |= damage;
    }
    return all;
}

int standinStartThreads(void) {
    for (Thread *thread = threads; thread < threads + 2; thread++) {
        pthread_t id;
        if (pipe(thread->question) || pipe(thread->answer) || pthread_create(&id, NULL, run, thread)) return -1;
    }
    return standinThreadDamage();
}
