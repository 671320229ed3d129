/* A stand-in libnvidia-ml.so.1, driven by $STANDIN_DIR/scenario, which it reads again when it changes.
 *
 *   driver version=580.178.04 cuda=13000
 *   gpu uuid=GPU-... name=NVIDIA_H100 minor=0 total=BYTES extra=BYTES temperature=40 ...
 *   mig gpu=0 uuid=MIG-... name=... total=BYTES
 *   process gpu=0 pid=7 used=BYTES [list=graphics|mps] [mig=0] [sm=90]
 *   fault call=NAME|* [gpu=N] result=CODE|hang|grow [delay=MS]
 *
 * Underscores in names become spaces. It also lists each entry of the stand-in CUDA driver's ledger
 * for as long as any process holds that entry's lock, so that forks pin a dead parent's memory.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { MAX_LINES = 4096, NONE = -1, DRIVER_RESERVE = 480 << 20 };

/* A handle is 1 + GPU + 256 * (1 + MIG instance). */
typedef uintptr_t Device;
#define GPU(d) ((int)((d) % 256) - 1)
#define INSTANCE(d) ((int)((d) / 256) - 1)

typedef struct { char kind[8], *text; int gpu; } Line;
typedef struct { unsigned pid; uint64_t used; unsigned gpu_instance, compute_instance; } Process;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Line lines[MAX_LINES];
static int line_count;

static void unlock(int *unused) { (void)unused; pthread_mutex_unlock(&mutex); }
#define LOCK __attribute__((cleanup(unlock), unused)) int locked = pthread_mutex_lock(&mutex)

/* The scenario */

static const char *in_dir(const char *name) {
    static __thread char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("STANDIN_DIR") ?: "/nonexistent", name);
    return path;
}

static const char *word(const Line *line, const char *key, const char *otherwise) {
    static __thread char value[256];
    char pattern[64];
    snprintf(pattern, sizeof pattern, " %s=", key);
    const char *found = line ? strstr(line->text, pattern) : NULL;
    return found && sscanf(found + strlen(pattern), "%255s", value) == 1 ? value : otherwise;
}

static uint64_t number(const Line *line, const char *key, uint64_t otherwise) {
    const char *value = word(line, key, NULL);
    return value ? strtoull(value, NULL, 0) : otherwise;
}

static void load(void) {
    static struct stat loaded;
    struct stat now;
    if (stat(in_dir("scenario"), &now)) return;
    if (now.st_ino == loaded.st_ino && now.st_size == loaded.st_size &&
        !memcmp(&now.st_mtim, &loaded.st_mtim, sizeof now.st_mtim)) return;
    loaded = now;
    while (line_count) free(lines[--line_count].text);
    FILE *file = fopen(in_dir("scenario"), "re");
    char text[1024];
    for (int gpus = 0; file && line_count < MAX_LINES && fgets(text, sizeof text, file);) {
        Line *line = &lines[line_count];
        if (sscanf(text, "%7s", line->kind) != 1) continue;
        line->text = strdup(text);
        line->gpu = strcmp(line->kind, "gpu") ? (int)number(line, "gpu", NONE) : gpus++;
        line_count++;
    }
    if (file) fclose(file);
}

#define EACH(line, wanted, on) \
    for (Line *line = lines; line < lines + line_count; line++) \
        if (((on) == NONE || line->gpu == (on)) && !strcmp(line->kind, wanted))

static Line *nth(const char *kind, int gpu, int place) {
    EACH(line, kind, gpu) if (!place--) return line;
    return NULL;
}

static Line *line_of(Device d) { return INSTANCE(d) < 0 ? nth("gpu", GPU(d), 0) : nth("mig", GPU(d), INSTANCE(d)); }

/* Applies the scenario's faults to one call. A hang lasts until its line is removed. */
static int fault(const char *call, int gpu, int is_fetch) {
    static int growths;
    for (;;) {
        char result[16] = "0";
        useconds_t delay = 0;
        {
            LOCK;
            load();
            EACH(line, "fault", NONE) {
                const char *name = word(line, "call", "*");
                if ((strcmp(name, "*") && strcmp(name, call)) || (line->gpu != NONE && line->gpu != gpu)) continue;
                snprintf(result, sizeof result, "%.15s", word(line, "result", "0"));
                delay = 1000 * number(line, "delay", 0);
            }
            /* Two fetches in three find that the list has grown since it was counted. */
            if (!strcmp(result, "grow")) return is_fetch && ++growths % 3 ? INSUFFICIENT_SIZE : OK;
        }
        if (delay) usleep(delay);
        if (strcmp(result, "hang")) return atoi(result);
        usleep(20000);
    }
}

#define ENTER_FETCH(gpu, is_fetch) int failed = fault(__func__, gpu, is_fetch); if (failed) return failed; LOCK
#define ENTER(gpu) ENTER_FETCH(gpu, 0)

static int copy_name(char *out, unsigned length, const char *name) {
    snprintf(out, length, "%s", name);
    while ((out = strchr(out, '_'))) *out = ' ';
    return OK;
}

/* The system */

int nvmlInit_v2(void) {
    int events = open(in_dir("events"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    dprintf(events, "nvml-init pid=%d\n", getpid());
    close(events);
    ENTER(NONE);
    return OK;
}
int nvmlInitWithFlags(unsigned flags) { (void)flags; return nvmlInit_v2(); }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned length) { ENTER(NONE); return copy_name(out, length, word(nth("driver", NONE, 0), "version", "580.178.04")); }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { ENTER(NONE); *out = number(nth("driver", NONE, 0), "cuda", 13000); return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { ENTER(NONE); *out = 0; EACH(line, "gpu", NONE) ++*out; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) { ENTER(index); *out = 1 + index; return line_of(*out) ? OK : INVALID_ARGUMENT; }

/* Devices */

#define TEXT(name, key, otherwise) \
    int name(Device d, char *out, unsigned length) { ENTER(GPU(d)); return copy_name(out, length, word(line_of(d), key, otherwise)); }
#define NUMBER(name, key, otherwise) \
    int name(Device d, unsigned *out) { ENTER(GPU(d)); *out = number(line_of(d), key, otherwise); return OK; }

TEXT(nvmlDeviceGetUUID, "uuid", "")
TEXT(nvmlDeviceGetName, "name", "NVIDIA_H100_80GB_HBM3")
NUMBER(nvmlDeviceGetMinorNumber, "minor", GPU(d))
NUMBER(nvmlDeviceGetPowerUsage, "power", 125290)
NUMBER(nvmlDeviceGetEnforcedPowerLimit, "power_limit", 700000)

int nvmlDeviceGetTemperature(Device d, int sensor, unsigned *out) { (void)sensor; ENTER(GPU(d)); *out = number(line_of(d), "temperature", 43); return OK; }
int nvmlDeviceGetUtilizationRates(Device d, unsigned out[2]) { ENTER(GPU(d)); out[0] = number(line_of(d), "utilization", 0); out[1] = 0; return OK; }
int nvmlDeviceGetMigMode(Device d, unsigned *current, unsigned *pending) { ENTER(GPU(d)); *current = *pending = !!nth("mig", GPU(d), 0); return OK; }
int nvmlDeviceGetMaxMigDeviceCount(Device d, unsigned *out) { ENTER(GPU(d)); *out = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device d, unsigned index, Device *out) { ENTER(GPU(d)); *out = d + 256 * (1 + index); return line_of(*out) ? OK : NOT_FOUND; }

/* Processes */

static unsigned gather(Device d, const char *list, Process *out) {
    unsigned count = 0;
    EACH(line, "process", GPU(d)) {
        if (strcmp(word(line, "list", "compute"), list) || (int)number(line, "mig", NONE) != INSTANCE(d)) continue;
        out[count++] = (Process){number(line, "pid", 0), number(line, "used", 0), ~0u, ~0u};
    }
    DIR *ledger = strcmp(list, "compute") || INSTANCE(d) >= 0 ? NULL : opendir(in_dir("ledger"));
    for (struct dirent *entry; ledger && count < MAX_LINES && (entry = readdir(ledger));) {
        int pid, gpu;
        char digits[21] = "";
        if (sscanf(entry->d_name, "%d-%d", &pid, &gpu) != 2 || gpu != GPU(d)) continue;
        int file = openat(dirfd(ledger), entry->d_name, O_RDONLY | O_CLOEXEC);
        /* Readers take turns, so that one's probe of the lock is not mistaken for a holder. */
        flock(dirfd(ledger), LOCK_EX);
        if (read(file, digits, 20) == 20 && flock(file, LOCK_EX | LOCK_NB)) out[count++] = (Process){pid, strtoull(digits, NULL, 10), ~0u, ~0u};
        close(file);
    }
    if (ledger) closedir(ledger);
    return count;
}

static Process found[MAX_LINES];

static int hand_over(unsigned length, unsigned *count, void *out, const void *items, size_t size) {
    int fits = length <= *count && (out || !length);
    if (fits && length) memcpy(out, items, length * size);
    *count = length;
    return fits ? OK : INSUFFICIENT_SIZE;
}

#define LIST(name, list) int name(Device d, unsigned *count, Process *out) { \
    ENTER_FETCH(GPU(d), !!out); return hand_over(gather(d, list, found), count, out, found, sizeof *found); }

LIST(nvmlDeviceGetComputeRunningProcesses_v3, "compute")
LIST(nvmlDeviceGetComputeRunningProcesses_v2, "compute")
LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, "graphics")
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3, "mps")

int nvmlDeviceGetProcessUtilization(Device d, void *out, unsigned *count, uint64_t since) {
    static struct { unsigned pid; uint64_t time; unsigned sm, memory, encoder, decoder; } samples[MAX_LINES];
    ENTER(GPU(d));
    unsigned length = 0;
    EACH(line, "process", GPU(d)) {
        samples[length] = (typeof(*samples)){number(line, "pid", 0), since + 1, number(line, "sm", 0), 0, 0, 0};
        length += !!samples[length].sm;
    }
    return length ? hand_over(length, count, out, samples, sizeof *samples) : NOT_FOUND;
}

typedef struct { unsigned version; uint64_t total, reserved, free, used; } Memory;

int nvmlDeviceGetMemoryInfo_v2(Device d, Memory *out) {
    ENTER(GPU(d));
    if (number(line_of(d), "forbidden", 0)) return 4;
    out->total = number(line_of(d), "total", 81559ull << 20);
    out->used = number(line_of(d), "extra", 0);
    const char *lists[] = {"compute", "graphics", "mps"};
    for (int list = 0; list < 3; list++)
        for (unsigned left = gather(d, lists[list], found); left--;)
            if (found[left].used != UINT64_MAX) out->used += found[left].used;
    out->reserved = DRIVER_RESERVE;
    out->free = out->total > out->used + out->reserved ? out->total - out->used - out->reserved : 0;
    return OK;
}
