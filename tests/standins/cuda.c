/* A stand-in libcuda.so.1, so that jobs run with no GPU.
 *
 * Under $STANDIN_DIR it reads `scenario` (the GPUs), appends to `events` (contexts, and frees that
 * meet a capture) and keeps `ledger/PID-GPU` (used bytes) for the stand-in NVML. Device memory is
 * host memory. Work runs at once, but a test can make it look unfinished: see "Gates". Captured
 * work is discarded, so graphs launch and do nothing.
 *
 * Like the real one it gets all memory through its import of `ioctl`, which leads to "The kernel" below, and loads
 * the library that CUDA_INJECTION64_PATH names. $STANDIN_REQUESTS picks the requests of another release.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100,
    INVALID_DEVICE = 101, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500,
    NOT_READY = 600, ILLEGAL_STATE = 401, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901,
};
enum { GLOBAL, THREAD_LOCAL, RELAXED };  /* capture modes */
enum { NOT_CAPTURING, CAPTURING, BROKEN }; /* capture statuses */
enum { MAX_GPUS = 16, MAX_STREAMS = 256, CONTEXT_FILES = 3 };
/* Serves without $STANDIN_DIR, in the virtual machine of tests/system. */
#define MACHINE_DIR "/var/lib/standin-gpus"
#define PAGE (2ull << 20)
#define CONTEXT_BYTES (518ull << 20)
#define STACKS_BYTES (414ull << 20)

typedef struct { int in_use, status, mode; _Atomic uint64_t gates; void *context; } Stream;
typedef struct { _Atomic int recorded; _Atomic uint64_t gates; } Event;
/* A context handle is a pointer to its GPU. */
typedef struct {
    char uuid[64];
    int index, minor, retained, ledger, no_vmm, rdma, pools, files[CONTEXT_FILES];
    /* With unified memory: what the system uses, and its page cache, which is reclaimed unless `no_reclaim`. */
    int integrated, no_reclaim;
    /* With `shared`, other processes' memory counts too. */
    int shared;
    uint32_t stacks, pool_block;
    uint64_t system, page_cache;
    uint64_t total, used, pool[9]; /* The pool's attributes, by number. */
    Stream legacy;
} Gpu;
typedef struct Allocation { struct Allocation *next; void *base; uint64_t size; Gpu *gpu; uint32_t block; } Allocation;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Gpu gpus[MAX_GPUS], *visible[MAX_GPUS];
static int gpu_count, visible_count;
static pid_t initialised_by;
static Stream streams[MAX_STREAMS];
static Allocation *allocations;
static __thread Gpu *current;
static __thread int thread_mode = GLOBAL;

static void unlock(int *unused) { (void)unused; pthread_mutex_unlock(&mutex); }
/* Holds the lock until the end of the enclosing block. */
#define LOCK __attribute__((cleanup(unlock), unused)) int locked = pthread_mutex_lock(&mutex)
/* As with the real driver, a forked child cannot use its parent's initialisation. */
#define NEED_INIT if (initialised_by != getpid()) return NOT_INITIALIZED
#define NEED_CONTEXT NEED_INIT; if (!current || !current->retained) return INVALID_CONTEXT
#define NEED_DEVICE(d) NEED_INIT; if ((d) < 0 || (d) >= visible_count) return INVALID_DEVICE

/* Files */

static const char *in_dir(const char *name) {
    static __thread char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("STANDIN_DIR") ?: MACHINE_DIR, name);
    return path;
}

static void note(const char *kind, const Gpu *gpu) {
    int file = open(in_dir("events"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (gpu) dprintf(file, "%s pid=%d gpu=%d\n", kind, getpid(), gpu->index);
    else dprintf(file, "%s pid=%d\n", kind, getpid());
    close(file);
}

static const char *ledger_path(const Gpu *gpu) {
    char name[64];
    struct stat pids = {0};
    /* Containers share the machine's ledger, and their PIDs repeat. */
    if (!getenv("STANDIN_DIR")) stat("/proc/self/ns/pid", &pids);
    snprintf(name, sizeof name, pids.st_ino ? "ledger/%d-%d-%lu" : "ledger/%d-%d", getpid(), gpu->index, pids.st_ino);
    return in_dir(name);
}

static void set_used(Gpu *gpu, uint64_t used) {
    char digits[21];
    gpu->used = used;
    snprintf(digits, sizeof digits, "%020llu", (unsigned long long)used);
    if (pwrite(gpu->ledger, digits, 20, 0) != 20) perror("stand-in libcuda: ledger");
}

static int open_device_file(const Gpu *gpu) {
    char path[32];
    snprintf(path, sizeof path, "/dev/nvidia%d", gpu->minor);
    return open(path, O_RDONLY | O_CLOEXEC);
}

static void read_scenario(void) {
    FILE *file = fopen(in_dir("scenario"), "re");
    char line[4096], *rest;
    while (file && gpu_count < MAX_GPUS && fgets(line, sizeof line, file)) {
        char *word = strtok_r(line, " \t\n", &rest);
        if (!word || strcmp(word, "gpu")) continue;
        Gpu *gpu = &gpus[gpu_count];
        gpu->index = gpu->minor = gpu_count++;
        gpu->total = 80ull << 30;
        while ((word = strtok_r(NULL, " \t\n", &rest))) {
            if (!strncmp(word, "uuid=", 5)) snprintf(gpu->uuid, sizeof gpu->uuid, "%s", word + 5);
            if (!strcmp(word, "vmm=0")) gpu->no_vmm = 1;
            if (!strcmp(word, "rdma=1")) gpu->rdma = 1;
            if (!strcmp(word, "pools=1")) gpu->pools = 1;
            if (!strcmp(word, "integrated=1")) gpu->integrated = 1;
            if (!strcmp(word, "shared=1")) gpu->shared = 1;
            if (!strcmp(word, "reclaim=0")) gpu->no_reclaim = 1;
            if (!strncmp(word, "system=", 7)) gpu->system = strtoull(word + 7, NULL, 10);
            if (!strncmp(word, "page_cache=", 11)) gpu->page_cache = strtoull(word + 11, NULL, 10);
            if (!strncmp(word, "minor=", 6)) gpu->minor = atoi(word + 6);
            if (!strncmp(word, "total=", 6)) gpu->total = strtoull(word + 6, NULL, 10);
        }
    }
    if (file) fclose(file);
}

/* The kernel. A GPU's device object is DEVICES plus its index, and a block's handle is its place in `blocks`. */

enum { CLIENT = 0x1c1d0002, DEVICES = 0x5c000000, SUBDEVICES = 0x5d000000, MAX_BLOCKS = 1 << 17, NO_MEMORY = 0x51 };
enum { FREE = 0x29, CONTROL = 0x2a, ALLOCATE = 0x2b, HEAP = 0x4a, UNCHECKED = 1, LEFT_ERRNO = 77 };
static struct { Gpu *gpu; uint64_t size; } blocks[MAX_BLOCKS];
static int (**import)(int, unsigned long, void *);

static uint64_t of_others(const Gpu *gpu) {
    DIR *ledger = gpu->shared ? opendir(in_dir("ledger")) : NULL;
    uint64_t sum = 0;
    for (struct dirent *entry; ledger && (entry = readdir(ledger));) {
        int pid, index;
        char digits[21] = {0};
        if (sscanf(entry->d_name, "%d-%d", &pid, &index) != 2 || pid == getpid() || index != gpu->index) continue;
        int file = openat(dirfd(ledger), entry->d_name, O_RDONLY | O_CLOEXEC);
        flock(dirfd(ledger), LOCK_EX);
        if (flock(file, LOCK_EX | LOCK_NB) && read(file, digits, 20) == 20) sum += strtoull(digits, NULL, 10);
        close(file);
        flock(dirfd(ledger), LOCK_UN);
    }
    if (ledger) closedir(ledger);
    return sum;
}

static uint64_t left_beside(const Gpu *gpu, uint64_t page_cache) {
    uint64_t taken = gpu->used + of_others(gpu) + gpu->system + page_cache;
    return taken < gpu->total ? gpu->total - taken : 0;
}

static uint64_t room(const Gpu *gpu) { return left_beside(gpu, gpu->no_reclaim ? gpu->page_cache : 0); }

static uint32_t add_block(uint32_t parent, uint32_t handle, uint32_t type, uint64_t size) {
    Gpu *gpu = &gpus[parent - DEVICES];
    int turn = gpu->shared ? open(in_dir("scenario"), O_RDONLY | O_CLOEXEC) : -1;
    flock(turn, LOCK_EX);
    int fits = type == UNCHECKED || size <= room(gpu);
    if (fits) {
        blocks[handle].gpu = gpu, blocks[handle].size = size;
        set_used(gpu, gpu->used + size);
    }
    if (turn >= 0) close(turn);
    return fits ? 0 : NO_MEMORY;
}

static uint32_t remove_object(uint32_t handle) {
    int is_device = handle >= DEVICES;
    for (uint32_t each = is_device ? 0 : handle; each < (is_device ? MAX_BLOCKS : handle + 1); each++) {
        Gpu *gpu = blocks[each].gpu;
        if (!gpu || (is_device && gpu->index != handle - DEVICES)) continue;
        set_used(gpu, gpu->used - blocks[each].size);
        blocks[each].gpu = NULL;
    }
    return 0;
}

static int is_requests(const char *kind) { return !strcmp(getenv("STANDIN_REQUESTS") ?: "", kind); }

static int parse_uuid(unsigned char *uuid, const Gpu *gpu) {
    const char *text = gpu->uuid + strlen("GPU-");
    for (int i = 0; i < 16; i++, text += 2) {
        if (*text == '-') text++;
        if (sscanf(text, "%2hhx", &uuid[i]) != 1) return INVALID_VALUE;
    }
    return OK;
}

static int kernel(int file, unsigned long code, void *argument) {
    uint32_t *words = argument, number = code & 0xff, length = code >> 16 & 0x3fff, *more = *(uint32_t **)(words + 4);
    uint32_t *status = words + (length == 48 ? 10 : length == 32 ? 6 : 12);
    if (number == FREE) words[3] = remove_object(words[2]);
    /* A request that is sent again must be as it was. */
    if (number == ALLOCATE) *status = *status ? 1 : add_block(words[1], words[2], more[1], *(uint64_t *)(more + 16));
    if (number == HEAP) words[5] = words[2] == 3 ? remove_object(words[11]) : add_block(words[1], words[11], words[12], *(uint64_t *)(words + 22));
    if (number == CONTROL && is_requests("no-uuid")) words[7] = 1;
    else if (number == CONTROL && words[2] == 0x800293) more[1] = words[1] - DEVICES + SUBDEVICES, words[7] = 0;
    else if (number == CONTROL) more[2] = 16, words[7] = parse_uuid((unsigned char *)(more + 3), &gpus[words[1] - SUBDEVICES]);
    errno = LEFT_ERRNO;
    return 0;
}

/* The kernel is no part of the driver, so the import leads to it through a page of its own. */
__attribute__((constructor)) static void connect_kernel(void) {
    size_t size = getpagesize();
    uint64_t *jump = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#if defined __x86_64__
    jump[0] = 0x0000000225ff; /* jmp [rip + 2] */
    __asm__("lea ioctl@GOTPCREL(%%rip), %0" : "=r"(import));
#else
    jump[0] = 0xd61f020058000050; /* ldr x16, . + 8; br x16 */
    /* No instruction gives the entry's address, so its low bits are read out of a load of it. */
    __asm__("adrp %0, :got:ioctl\n"
            "1: ldr x9, [%0, :got_lo12:ioctl]; ldr w9, 1b; ubfx w9, w9, 10, 12; add %0, %0, x9, lsl 3"
            : "=&r"(import) : : "x9");
#endif
    jump[1] = (uintptr_t)kernel;
    mprotect(jump, size, PROT_READ | PROT_EXEC);
    __builtin___clear_cache((char *)jump, (char *)(jump + 2));
    mprotect((void *)((uintptr_t)import & -size), size, PROT_READ | PROT_WRITE);
    *import = (void *)jump;
}

/* For a test's own hook. */
void *standinImport(void) { return import; }

static void request_of_kernel(uint32_t number, uint32_t length, uint32_t *words) {
    errno = 0;
    if ((*import)(-1, 0xc0004600 | length << 16 | number, words) || errno != LEFT_ERRNO) note("answer-changed", NULL);
}

/* A new block's handle, or 0. As with the real driver, a request that is refused is sent twice. */
static uint32_t take(Gpu *gpu, uint64_t size, uint32_t type) {
    static uint32_t handle;
    while (blocks[handle = handle % (MAX_BLOCKS - 1) + 1].gpu) {}
    for (int try = 0; try < 2; try++) {
        uint64_t more[16] = {[0] = (uint64_t)type << 32, [8] = size}, request[23] = {[2] = (uintptr_t)more, [11] = size};
        uint32_t *words = (uint32_t *)request, length = is_requests("525") ? 32 : is_requests("unknown") ? 56 : 48;
        words[0] = CLIENT, words[1] = DEVICES + gpu->index, words[2] = handle, words[3] = 0x40;
        if (is_requests("heap")) words[2] = 2, words[11] = handle, words[12] = type, request_of_kernel(HEAP, 184, words);
        else request_of_kernel(ALLOCATE, length, words);
        if (!words[is_requests("heap") ? 5 : length == 48 ? 10 : length == 32 ? 6 : 12]) return handle;
    }
    return 0;
}

static void give(uint32_t handle) {
    uint64_t request[4] = {CLIENT, handle};
    /* With "unseen-frees", memory goes in a way that no hook sees. */
    if (is_requests("unseen-frees")) remove_object(handle);
    else if (handle) request_of_kernel(FREE, 16, (uint32_t *)request);
}

/* Devices and contexts */

static Gpu *gpu_named(const char *name) {
    char *end;
    long index = strtol(name, &end, 10);
    if (!*end) return index >= 0 && index < gpu_count ? &gpus[index] : NULL;
    for (int i = 0; i < gpu_count; i++)
        if (!strncmp(gpus[i].uuid, name, strlen(name))) return &gpus[i];
    return NULL;
}

static void choose_visible(void) {
    const char *wanted = getenv("CUDA_VISIBLE_DEVICES");
    if (!wanted) {
        for (int i = 0; i < gpu_count; i++) visible[visible_count++] = &gpus[i];
        return;
    }
    char *names = strdup(wanted), *rest;
    /* The list ends at its first invalid entry. */
    for (char *name = strtok_r(names, ", ", &rest); name; name = strtok_r(NULL, ", ", &rest)) {
        if (visible_count == MAX_GPUS || !gpu_named(name)) break;
        visible[visible_count++] = gpu_named(name);
    }
    free(names);
}

int cuInit(unsigned flags) {
    if (initialised_by && initialised_by != getpid()) return NOT_INITIALIZED;
    LOCK;
    if (!initialised_by) {
        void *injected = getenv("CUDA_INJECTION64_PATH") ? dlopen(getenv("CUDA_INJECTION64_PATH"), RTLD_LAZY) : NULL;
        int (*initialise)(void) = injected ? dlsym(injected, "InitializeInjection") : NULL;
        if (initialise) initialise();
        read_scenario();
        choose_visible();
        for (int i = 0; i < visible_count; i++) open_device_file(visible[i]);
        initialised_by = getpid();
    }
    return visible_count ? OK : NO_DEVICE;
}

int cuDriverGetVersion(int *version) { *version = 13000; return OK; }
int cuGetErrorName(int error, const char **name) { *name = "CUDA_ERROR"; return OK; }
int cuGetErrorString(int error, const char **text) { *text = "stand-in driver error"; return OK; }
int cuDeviceGetCount(int *count) { NEED_INIT; *count = visible_count; return OK; }
int cuDeviceGet(int *device, int ordinal) { NEED_DEVICE(ordinal); *device = ordinal; return OK; }
int cuDeviceTotalMem_v2(size_t *total, int device) { NEED_DEVICE(device); *total = visible[device]->total; return OK; }
int cuDeviceCanAccessPeer(int *able, int device, int peer) { NEED_DEVICE(peer); *able = 1; return OK; }

int cuDeviceGetAttribute(int *value, int which, int device) {
    enum { INTEGRATED = 18, VMM_SUPPORTED = 102, RDMA_WITH_VMM = 110, POOLS_SUPPORTED = 115 };
    NEED_DEVICE(device);
    Gpu *gpu = visible[device];
    *value = which == VMM_SUPPORTED ? !gpu->no_vmm : which == RDMA_WITH_VMM ? gpu->rdma : which == POOLS_SUPPORTED && gpu->pools;
    if (which == INTEGRATED) *value = gpu->integrated;
    return OK;
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    NEED_DEVICE(device);
    return parse_uuid(uuid, visible[device]);
}

int cuDeviceGetUuid(unsigned char *uuid, int device) { return cuDeviceGetUuid_v2(uuid, device); }

int cuDevicePrimaryCtxRetain(Gpu **context, int device) {
    NEED_DEVICE(device);
    LOCK;
    Gpu *gpu = *context = visible[device];
    if (gpu->retained++) return OK;
    for (int i = 0; i < CONTEXT_FILES; i++) gpu->files[i] = open_device_file(gpu);
    mkdir(in_dir("ledger"), 0777);
    gpu->ledger = open(ledger_path(gpu), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    set_used(gpu, 0);
    uint32_t type = gpu->shared ? 0 : UNCHECKED;
    if (!gpu->shared) take(gpu, CONTEXT_BYTES - STACKS_BYTES, type), gpu->stacks = take(gpu, STACKS_BYTES, type);
    /* Forks share this lock, so they pin a dead parent's entry as they pin its memory. */
    flock(gpu->ledger, LOCK_SH);
    if (gpu->shared && !take(gpu, CONTEXT_BYTES, type)) return gpu->retained = 0, OUT_OF_MEMORY;
    note("context", gpu);
    return OK;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    NEED_DEVICE(device);
    LOCK;
    Gpu *gpu = visible[device];
    if (!gpu->retained) return INVALID_CONTEXT;
    if (--gpu->retained) return OK;
    for (int i = 0; i < CONTEXT_FILES; i++) close(gpu->files[i]);
    unlink(ledger_path(gpu));
    give(DEVICES + gpu->index);
    close(gpu->ledger);
    return OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    NEED_DEVICE(device);
    LOCK;
    *flags = 0;
    *active = visible[device]->retained > 0;
    return OK;
}

/* Only the limit of kernels' stacks, whose block is replaced. */
int cuCtxSetLimit(int limit, size_t bytes) {
    NEED_CONTEXT;
    LOCK;
    give(current->stacks);
    current->stacks = take(current, STACKS_BYTES / 1024 * bytes, UNCHECKED);
    return OK;
}

/* Loads a kernel that needs larger stacks. Its code is allocated between the old block and the new. */
int cuKernelGetFunction(void **function, void *kernel) {
    NEED_CONTEXT;
    LOCK;
    give(current->stacks);
    take(current, 2 << 20, UNCHECKED);
    current->stacks = take(current, 2 * STACKS_BYTES, UNCHECKED);
    return OK;
}

int cuCtxSetCurrent(Gpu *context) { NEED_INIT; current = context; return OK; }
int cuCtxDestroy_v2(Gpu *context) { return INVALID_VALUE; } /* There are only primary ones. */
int cuCtxGetCurrent(Gpu **context) { NEED_INIT; *context = current; return OK; }

/* Gates, for tests. Work queued behind a closed gate looks unfinished, as does work that waits on it. */

static _Atomic uint64_t closed_gates, free_gates;
static _Atomic int gate_count, frees_begun;

/* The handles 0, 1 and 2 are the default streams. */
static Stream *resolve(Stream *stream) { return (uintptr_t)stream > 2 ? stream : &current->legacy; }
static int query(uint64_t gates) { return gates & closed_gates ? NOT_READY : OK; }
static int await(uint64_t gates) { while (query(gates)) usleep(200); return OK; }

static uint64_t close_gate(_Atomic uint64_t *behind) {
    uint64_t gate = 1ull << gate_count++;
    closed_gates |= gate;
    *behind |= gate;
    return gate;
}

uint64_t standinHoldStream(Stream *stream) { return close_gate(&resolve(stream)->gates); }
uint64_t standinHoldFrees(void) { return close_gate(&free_gates); }
void standinOpen(uint64_t gate) { closed_gates &= ~gate; }
int standinFreesBegun(void) { return frees_begun; }

/* Streams and captures */

int cuStreamGetCtx(Stream *stream, void **context) { *context = stream->context; return OK; }

int cuStreamCreate(Stream **stream, unsigned flags) {
    NEED_CONTEXT;
    LOCK;
    /* The lowest free slot, so that a destroyed stream's handle is reused at once. */
    for (Stream *slot = streams; slot < streams + MAX_STREAMS; slot++) {
        if (slot->in_use) continue;
        *slot = (Stream){.in_use = 1, .context = current};
        *stream = slot;
        return OK;
    }
    return OUT_OF_MEMORY;
}

int cuStreamDestroy_v2(Stream *stream) { NEED_INIT; LOCK; *stream = (Stream){0}; return OK; }

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return OK;
}

int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    NEED_INIT;
    LOCK;
    if ((uintptr_t)stream <= 2) return CAPTURE_UNSUPPORTED;
    if (stream->status) return ILLEGAL_STATE;
    stream->status = CAPTURING;
    stream->mode = mode;
    return OK;
}

int cuStreamEndCapture(Stream *stream, void **graph) {
    NEED_INIT;
    LOCK;
    if ((uintptr_t)stream <= 2 || !stream->status) return ILLEGAL_STATE;
    int broken = stream->status == BROKEN;
    stream->status = NOT_CAPTURING;
    if (graph) *graph = broken ? NULL : stream;
    return broken ? CAPTURE_INVALIDATED : OK;
}

int cuStreamIsCapturing(Stream *stream, int *status) {
    if ((uintptr_t)stream <= 2) { NEED_CONTEXT; }
    NEED_INIT;
    LOCK;
    /* The real driver may crash here. */
    if ((uintptr_t)stream > 2 && !stream->in_use) return INVALID_HANDLE;
    *status = resolve(stream)->status;
    return OK;
}

static int is_capturing(Stream *stream) { LOCK; return resolve(stream)->status; }

static int break_capture(Stream *stream) {
    stream->status = BROKEN;
    note("capture-broken", NULL);
    return CAPTURE_UNSUPPORTED;
}

/* For a call that a capturing stream does not allow. */
static int forbid_in_capture(Stream *stream) { LOCK; return stream->status ? break_capture(stream) : OK; }

/* For a call that breaks every global-mode capture unless its thread is in relaxed mode. */
static int forbid_unless_relaxed(void) {
    LOCK;
    int result = OK;
    for (Stream *stream = streams; thread_mode != RELAXED && stream < streams + MAX_STREAMS; stream++)
        if (stream->status && stream->mode == GLOBAL) result = break_capture(stream);
    return result;
}

int cuStreamQuery(Stream *s) { NEED_CONTEXT; return forbid_in_capture(resolve(s)) ?: query(resolve(s)->gates); }
int cuStreamSynchronize(Stream *s) { NEED_CONTEXT; return forbid_in_capture(resolve(s)) ?: await(resolve(s)->gates); }

static _Atomic int context_waits;
int standinContextWaits(void) { return context_waits; }

/* In any mode, this breaks every capture of its context. */
int cuCtxSynchronize(void) {
    NEED_CONTEXT;
    context_waits++;
    int result = OK;
    for (Stream *s = streams; s < streams + MAX_STREAMS; s++)
        if (s->context == current) result = forbid_in_capture(s) ?: result;
    return result ?: await(~free_gates);
}

int cuGraphInstantiateWithFlags(void **exec, void *graph, uint64_t flags) { *exec = graph; return OK; }
int cuGraphLaunch(void *exec, Stream *stream) { return OK; }
int cuGraphExecDestroy(void *exec) { return OK; }
int cuGraphDestroy(void *graph) { return OK; }

/* Events */

int cuEventCreate(Event **event, unsigned flags) { NEED_CONTEXT; *event = calloc(1, sizeof **event); return OK; }
int cuEventDestroy_v2(Event *event) { NEED_INIT; free(event); return OK; }
int cuEventQuery(Event *event) { NEED_INIT; return forbid_unless_relaxed() ?: query(event->gates); }
int cuEventSynchronize(Event *event) { NEED_INIT; return forbid_unless_relaxed() ?: await(event->gates); }

int cuEventRecord(Event *event, Stream *stream) {
    NEED_CONTEXT;
    event->gates = resolve(stream)->gates;
    event->recorded = !is_capturing(stream);
    return OK;
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    NEED_CONTEXT;
    resolve(stream)->gates |= event->gates;
    /* A capture cannot depend on work outside it. */
    return event->recorded ? forbid_in_capture(resolve(stream)) : OK;
}

/* Memory */

/* For the stand-in PyTorch: what the driver would serve, which can be more than it calls free. */
int standinRoom(size_t *bytes) { NEED_CONTEXT; LOCK; *bytes = room(current); return OK; }

int cuMemAlloc_v2(void **address, size_t bytes) {
    NEED_CONTEXT;
    if (!bytes) return INVALID_VALUE;
    if (forbid_unless_relaxed()) return CAPTURE_UNSUPPORTED;
    LOCK;
    uint64_t size = (bytes + PAGE - 1) / PAGE * PAGE;
    uint32_t block = bytes >> 50 ? 0 : take(current, size, 0);
    if (!block) return OUT_OF_MEMORY;
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) return give(block), OUT_OF_MEMORY;
    Allocation *allocation = malloc(sizeof *allocation);
    *allocation = (Allocation){allocations, base, size, current, block};
    allocations = allocation;
    *address = base;
    return OK;
}

static void begin_free(void) {
    frees_begun++;
    await(free_gates);
    /* The free goes ahead, so that a test sees the broken capture and not a leak. */
    forbid_unless_relaxed();
    LOCK;
    int captures = 0;
    for (int i = 0; i < MAX_STREAMS; i++) captures += streams[i].status != NOT_CAPTURING;
    if (captures) note("free-during-capture", NULL);
}

int cuMemFree_v2(void *address) {
    NEED_CONTEXT;
    begin_free();
    LOCK;
    for (Allocation **link = &allocations; *link; link = &(*link)->next) {
        Allocation *found = *link;
        if (found->base != address) continue;
        *link = found->next;
        munmap(found->base, found->size);
        give(found->block);
        free(found);
        return OK;
    }
    return INVALID_VALUE;
}

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    NEED_CONTEXT;
    LOCK;
    *total = current->total;
    *available = left_beside(current, current->page_cache);
    return OK;
}

/* The driver's own pool, whose handle is a pointer to its GPU. It keeps all that is freed, in chunks. */

enum { RESERVED = 5, RESERVED_HIGH, USED, USED_HIGH };
#define CHUNKS(bytes) (((bytes) + 16 * PAGE - 1) / (16 * PAGE) * (16 * PAGE))

static void set_pool(Gpu *gpu, uint64_t used, uint64_t reserved) {
    if (reserved != gpu->pool[RESERVED]) {
        give(gpu->pool_block);
        gpu->pool_block = reserved ? take(gpu, reserved, UNCHECKED) : 0;
    }
    gpu->pool[USED] = used;
    gpu->pool[RESERVED] = reserved;
    if (used > gpu->pool[USED_HIGH]) gpu->pool[USED_HIGH] = used;
    if (reserved > gpu->pool[RESERVED_HIGH]) gpu->pool[RESERVED_HIGH] = reserved;
}

int cuDeviceGetMemPool(Gpu **pool, int device) { NEED_DEVICE(device); *pool = visible[device]; return OK; }
int cuDeviceGetDefaultMemPool(Gpu **pool, int device) { return cuDeviceGetMemPool(pool, device); }
int cuMemPoolGetAttribute(Gpu *gpu, int which, uint64_t *value) { LOCK; *value = gpu->pool[which]; return OK; }
int cuMemPoolSetAttribute(Gpu *gpu, int which, uint64_t *value) { LOCK; gpu->pool[which] = *value; return OK; }

int cuMemPoolTrimTo(Gpu *gpu, size_t keep) {
    begin_free();
    LOCK;
    set_pool(gpu, gpu->pool[USED], CHUNKS(gpu->pool[USED]));
    return OK;
}

int cuMemAllocAsync(uint64_t **address, size_t bytes, Stream *stream) {
    NEED_CONTEXT;
    LOCK;
    uint64_t *header = malloc(sizeof *header + bytes), used = current->pool[USED] + bytes;
    *header = bytes;
    *address = header + 1;
    set_pool(current, used, used > current->pool[RESERVED] ? CHUNKS(used) : current->pool[RESERVED]);
    return OK;
}

int cuMemFreeAsync(uint64_t *address, Stream *stream) {
    NEED_CONTEXT;
    LOCK;
    set_pool(current, current->pool[USED] - address[-1], current->pool[RESERVED]);
    free(address - 1);
    return OK;
}

/* Virtual memory. A handle is one page, mapped at most once. Touching a page that is unmapped, or
 * has not been given access, is a segmentation fault. */

typedef struct { Gpu *gpu; int references; uint32_t block; } Page;
typedef struct Range { struct Range *next; char *base; uint64_t size; Page **pages; } Range;
typedef struct { int type, handle_types, location_type, device; void *win32; char compression, rdma; } Properties;
static Range *ranges;

static int blank(void *address, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    return mmap(address, bytes, PROT_NONE, flags, -1, 0) == MAP_FAILED ? OUT_OF_MEMORY : OK;
}

static Page **slot_at(char *address) {
    for (Range *range = ranges; range && (uintptr_t)address % PAGE == 0; range = range->next)
        if (address >= range->base && address < range->base + range->size)
            return &range->pages[(address - range->base) / PAGE];
    return NULL;
}

static int drop_page(Page *page) {
    if (--page->references) return OK;
    give(page->block);
    free(page);
    return OK;
}

int cuMemGetAllocationGranularity(size_t *bytes, const Properties *properties, int option) {
    *bytes = PAGE;
    return OK;
}

int cuMemAddressReserve(char **address, size_t bytes, size_t alignment, void *hint, uint64_t flags) {
    NEED_INIT;
    if (!bytes || bytes % PAGE || flags) return INVALID_VALUE;
    char *wide = mmap(NULL, bytes + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (wide == MAP_FAILED) return OUT_OF_MEMORY;
    size_t lead = -(uintptr_t)wide % PAGE;
    if (lead) munmap(wide, lead);
    munmap(wide + lead + bytes, PAGE - lead);
    LOCK;
    Range *range = malloc(sizeof *range);
    *range = (Range){ranges, wide + lead, bytes, calloc(bytes / PAGE, sizeof(Page *))};
    ranges = range;
    *address = range->base;
    return OK;
}

int cuMemAddressFree(char *address, size_t bytes) {
    NEED_INIT;
    LOCK;
    for (Range **link = &ranges; *link; link = &(*link)->next) {
        Range *found = *link;
        if (found->base != address || found->size != bytes) continue;
        for (uint64_t i = 0; i < bytes / PAGE; i++)
            if (found->pages[i]) return INVALID_VALUE;
        *link = found->next;
        munmap(address, bytes);
        free(found->pages);
        free(found);
        return OK;
    }
    return INVALID_VALUE;
}

int cuMemCreate(Page **page, size_t bytes, const Properties *properties, uint64_t flags) {
    NEED_DEVICE(properties->device);
    if (bytes != PAGE || flags || properties->type != 1 || properties->location_type != 1) return INVALID_VALUE;
    LOCK;
    Gpu *gpu = visible[properties->device];
    /* Stricter than the driver, which lets the mark be left out. */
    if (properties->rdma != gpu->rdma) return INVALID_VALUE;
    uint32_t block = take(gpu, PAGE, 0);
    if (!block) return OUT_OF_MEMORY;
    *page = malloc(sizeof **page);
    **page = (Page){gpu, 1, block};
    return OK;
}

int cuMemRelease(Page *page) { NEED_INIT; LOCK; return drop_page(page); }

int cuMemMap(char *address, size_t bytes, size_t offset, Page *page, uint64_t flags) {
    NEED_INIT;
    LOCK;
    Page **slot = slot_at(address);
    if (!slot || *slot || bytes != PAGE || offset || flags || page->references != 1) return INVALID_VALUE;
    (*slot = page)->references++;
    return OK;
}

int cuMemSetAccess(char *address, size_t bytes, const void *descriptions, size_t count) {
    NEED_INIT;
    LOCK;
    for (char *at = address; at < address + bytes; at += PAGE)
        if (bytes % PAGE || !slot_at(at) || !*slot_at(at)) return INVALID_VALUE;
    return mprotect(address, bytes, PROT_READ | PROT_WRITE) ? OUT_OF_MEMORY : OK;
}

int cuMemUnmap(char *address, size_t bytes) {
    NEED_INIT;
    begin_free();
    LOCK;
    Page **slot = slot_at(address);
    if (!slot || !*slot || bytes != PAGE) return INVALID_VALUE;
    drop_page(*slot);
    *slot = NULL;
    return blank(address, bytes);
}

static int copy(void *to, const void *from, size_t bytes, Stream *stream) {
    NEED_CONTEXT;
    if (bytes && !is_capturing(stream)) memmove(to, from, bytes);
    return OK;
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t n, Stream *s) { return copy(to, from, n, s); }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t n, Stream *s) { return copy(to, from, n, s); }
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t n, Stream *s) { return copy(to, from, n, s); }
int cuMemcpyPeerAsync(void *to, Gpu *a, const void *from, Gpu *b, size_t n, Stream *s) { return copy(to, from, n, s); }

int cuMemsetD8Async(void *to, unsigned char value, size_t bytes, Stream *stream) {
    NEED_CONTEXT;
    if (bytes && !is_capturing(stream)) memset(to, value, bytes);
    return OK;
}

/* The one kernel: `scale_add` of examples/job.ptx. */

int cuModuleLoadData(void **module, const void *image) { NEED_CONTEXT; *module = current; return OK; }
int cuModuleUnload(void *module) { return OK; }

int cuModuleGetFunction(void **function, void *module, const char *name) {
    *function = module;
    return strcmp(name, "scale_add") ? NOT_FOUND : OK;
}

int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared, Stream *stream, void **args,
                   void **extra) {
    NEED_CONTEXT;
    if (is_capturing(stream)) return OK;
    uint32_t *out = *(uint32_t **)args[0], *in = *(uint32_t **)args[1];
    uint32_t factor = *(uint32_t *)args[2], length = *(uint32_t *)args[3];
    for (uint64_t i = 0; i < length && i < (uint64_t)grid_x * block_x; i++) out[i] = in[i] * factor + i;
    return OK;
}
