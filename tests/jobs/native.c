/* A program with no allocator and no Python. Each line of input is a command and a number, and is answered with a number. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuDevicePrimaryCtxRelease_v2(int), cuCtxSetCurrent(void *);
int cuMemAlloc_v2(void **, size_t), cuMemFree_v2(void *), cuCtxSetLimit(int, size_t), standinStartThreads(void);
int cuKernelGetFunction(void **, void *);
void **standinImport(void);

static void *context, *frames[1 << 15];
static long frame_count;
static atomic_long signals, hooked, churned;

static int select_gpu(int ordinal) { return !(cuInit(0) || cuDevicePrimaryCtxRetain(&context, ordinal) || cuCtxSetCurrent(context)); }
static int keep_frame(long mib) { return !cuMemAlloc_v2(&frames[frame_count], mib << 20) && ++frame_count; }
static int allocate_slab(long mib) { return !cuMemAlloc_v2(&frames[frame_count], mib << 20) && ++frame_count; }
static int load_model(long mib) { return allocate_slab(mib); }

/* Calls into a library of this name, which takes 64 MiB, and unloads it. */
static int use_library(const char *name) {
    void *library = dlopen(name, RTLD_NOW);
    int result = ((int (*)(void))dlsym(library, "create"))();
    return !dlclose(library) && !result;
}

static void *churn(void *rounds) {
    cuCtxSetCurrent(context);
    for (long round = 0; round != (long)rounds; round++, churned++) {
        void *block;
        if (cuMemAlloc_v2(&block, (2 + round % 5 * 2) << 20) || cuMemFree_v2(block)) abort();
    }
    return NULL;
}

static void count_signal(int number) { signals++; }

/* Allocates on four threads, while this one forks, signals them and loads a library. */
static int storm(long rounds) {
    pthread_t threads[4];
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = count_signal, .sa_flags = SA_RESTART}, NULL);
    for (int i = 0; i < 4; i++) pthread_create(&threads[i], NULL, churn, (void *)rounds);
    for (int status, i = 0; churned < 4 * rounds; i++) {
        dlclose(dlopen("libm.so.6", RTLD_NOW));
        pid_t child = fork();
        if (!child) _exit(!dlopen("libm.so.6", RTLD_NOW));
        if (waitpid(child, &status, 0) != child || status) return 0;
        pthread_kill(threads[i % 4], SIGUSR1);
    }
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    return 1;
}

/* As threadpoolctl's callback does when it waits for Python's lock, this keeps the loader's while another thread allocates. */
static void *keep_one(void *mib) { return cuCtxSetCurrent(context) ? NULL : (void *)(long)keep_frame((long)mib); }
static int under_loader_lock(struct dl_phdr_info *library, size_t size, void *mib) {
    pthread_t thread;
    void *result;
    return !pthread_create(&thread, NULL, keep_one, mib) && !pthread_join(thread, &result) && result;
}

static int (*next)(int, unsigned long, void *);
static int own_hook(int file, unsigned long code, void *argument) { return hooked++, next(file, code, argument); }
static int add_hook(void **slot) {
    mprotect((void *)((long)slot & -getpagesize()), 1, PROT_READ | PROT_WRITE);
    return next = *slot, *slot = own_hook, 1;
}

int main(void) {
    char command[32];
    struct sigaction on_abort;
    signal(SIGCHLD, count_signal);
    for (long number, value; scanf("%31s %ld", command, &number) == 2; printf("%ld\n", value), fflush(stdout)) {
#define IF(word) if (!strcmp(command, word))
        value = 1;
        IF("gpu") value = select_gpu(number);
        IF("reset") cuDevicePrimaryCtxRelease_v2(number);
        IF("threads") value = !standinStartThreads();
        IF("frame") value = keep_frame(number);
        IF("pages") while (number--) keep_frame(2);
        IF("model") value = load_model(number);
        IF("free") while (number--) cuMemFree_v2(frames[--frame_count]);
        IF("limit") cuCtxSetLimit(0, number);
        IF("kernel") cuKernelGetFunction(NULL, NULL);
        IF("churn") pthread_create(&(pthread_t){0}, NULL, churn, (void *)number);
        IF("churned") value = churned;
        IF("storm") value = storm(number);
        IF("locked") value = dl_iterate_phdr(under_loader_lock, (void *)number);
        IF("hook") value = add_hook(standinImport());
        IF("hooked") value = hooked;
        IF("signals") value = signals;
        IF("children") value = waitpid(-1, NULL, WNOHANG | __WALL) != -1;
        IF("handles-abort") sigaction(SIGABRT, NULL, &on_abort), value = on_abort.sa_handler != SIG_DFL;
        IF("exit") exit(number);
        IF("abort") abort();
        if (command[0] == '.') value = use_library(command);
    }
}
