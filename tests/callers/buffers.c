/* Uses the C interface as a program would, and exits 1 at the first thing that is wrong. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vramscope.h>

#include "driver.h"

#define MIB (1ull << 20)
#define CHECK(truth) ((truth) || (fprintf(stderr, "line %d: %s\n", __LINE__, vramscope_last_error()), exit(1), 0))

static vramscope_stats stats(int device) {
    vramscope_stats found;
    CHECK(vramscope_get_stats(device, &found) == VRAMSCOPE_OK);
    return found;
}

static void *alloc(size_t bytes, int device) {
    void *buffer;
    CHECK(vramscope_alloc(&buffer, bytes, device, NULL) == VRAMSCOPE_OK);
    return buffer;
}

static uint64_t empty(void) {
    uint64_t returned;
    CHECK(vramscope_empty_cache(&returned) == VRAMSCOPE_OK);
    return returned;
}

static void figures(void) {
    CHECK(stats(0).allocations == 0 && empty() == 0);
    void *buffer = alloc(64 * MIB, 1);
    CHECK(stats(0).live == 0 && stats(1).live == 64 * MIB);
    CHECK(!vramscope_record_stream(buffer, NULL) && !vramscope_free(buffer, 1));
    vramscope_stats freed = stats(1);
    CHECK(freed.live == 0 && freed.peak_live == 64 * MIB && freed.releasable >= 64 * MIB);
    CHECK(empty() == freed.releasable && !vramscope_reset_peaks(1) && stats(1).peak_held == 0);
}

static void failures(void) {
    void *buffer = &buffer, *twice = alloc(1, 0);
    CHECK(vramscope_alloc(&buffer, 1ull << 40, 0, NULL) == VRAMSCOPE_OUT_OF_MEMORY && !buffer);
    CHECK(strstr(vramscope_last_error(), "out of") && stats(0).ooms == 1);
    CHECK(vramscope_alloc(&buffer, SIZE_MAX, 0, NULL) != VRAMSCOPE_OK);
    CHECK(vramscope_alloc(&buffer, 1, -1, NULL) == VRAMSCOPE_INVALID);
    CHECK(vramscope_alloc(&buffer, 1, 99, NULL) != VRAMSCOPE_OK);
    CHECK(vramscope_alloc(NULL, 1, 0, NULL) == VRAMSCOPE_INVALID);
    CHECK(vramscope_get_stats(0, NULL) == VRAMSCOPE_INVALID);
    CHECK(!alloc(0, 0) && !vramscope_free(NULL, 0) && !vramscope_free(twice, 0));
    CHECK(!vramscope_free(twice, 0) && !vramscope_free(&buffer, 0) && stats(0).live == 0);
    CHECK(vramscope_base_allocation(twice, &buffer, &(size_t){0}) == VRAMSCOPE_INVALID);
    CHECK(!vramscope_empty_cache(NULL));
}

static void pools(void) {
    void *stream = new_stream(), *buffer;
    CHECK(!vramscope_begin_pool(0, 7) && !cuStreamBeginCapture_v2(stream, 0));
    CHECK(!vramscope_alloc(&buffer, 64 * MIB, 0, stream) && !vramscope_free(buffer, 0));
    CHECK(vramscope_empty_cache(NULL) == VRAMSCOPE_CAPTURING);
    CHECK(!cuStreamEndCapture(stream, &buffer) && !vramscope_end_pool(0, 7));
    CHECK(empty() == 0 && stats(0).cached >= 64 * MIB);
    CHECK(!vramscope_release_pool(0, 7) && empty() >= 64 * MIB);
}

static void releasing_a_pool_spares_another_librarys_capture(void) {
    void *stream = new_stream(), *foreign = new_stream(), *buffer;
    CHECK(!vramscope_begin_pool(0, 8) && !cuStreamBeginCapture_v2(stream, 0));
    CHECK(!vramscope_alloc(&buffer, 64 * MIB, 0, stream) && !vramscope_free(buffer, 0));
    CHECK(!cuStreamEndCapture(stream, &buffer) && !vramscope_end_pool(0, 8) && !vramscope_release_pool(0, 8));
    CHECK(!cuStreamBeginCapture_v2(foreign, 0) && empty() >= 64 * MIB && !cuStreamEndCapture(foreign, &buffer));
}

static void another_devices_default_stream_delays_reuse(void) {
    void *context, *buffer = alloc(8 * MIB, 0);
    CHECK(!cuDevicePrimaryCtxRetain(&context, 1) && !cuCtxSetCurrent(context));
    uint64_t gate = standinHoldStream(NULL);
    CHECK(!vramscope_record_stream(buffer, NULL) && !vramscope_free(buffer, 0) && stats(0).releasable == 0);
    standinOpen(gate);
    CHECK(empty() >= 8 * MIB);
}

static void an_external_stream_may_be_destroyed(void) {
    void *stream = new_stream(), *buffer;
    CHECK(!vramscope_external_stream(stream) && !vramscope_alloc(&buffer, 64 * MIB, 0, stream));
    CHECK(!cuStreamDestroy_v2(stream) && !vramscope_free(buffer, 0) && empty() == 64 * MIB);
}

static void forks(void) {
    void *buffer;
    int status;
    if (fork() == 0) _exit(vramscope_alloc(&buffer, 1, 0, NULL));
    CHECK(wait(&status) > 0 && WEXITSTATUS(status) == VRAMSCOPE_FORKED);
}

int main(void) {
    CHECK(vramscope_abi_version() == VRAMSCOPE_ABI_VERSION && !*vramscope_last_error());
    figures();
    failures();
    pools();
    releasing_a_pool_spares_another_librarys_capture();
    another_devices_default_stream_delays_reuse();
    an_external_stream_may_be_destroyed();
    forks();
    return 0;
}
