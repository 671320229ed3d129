// Times a warm allocate and free, in PyTorch's allocator and in ours, with no Python between calls.
#include <c10/cuda/CUDACachingAllocator.h>
#include <vramscope.h>

#include <chrono>
#include <cmath>
#include <random>
#include <vector>

namespace {

constexpr size_t LIVE = 256, PAIRS = 100000;

struct Step {
    size_t slot, bytes;
};

// Each step frees one of the live buffers and allocates another, log-uniform from 512 B to 64 MiB.
std::vector<Step> script() {
    std::mt19937_64 random(0);
    std::uniform_real_distribution<double> exponent(9, 26);
    std::vector<Step> steps(LIVE + PAIRS);
    for (size_t i = 0; i < steps.size(); i++)
        steps[i] = {i < LIVE ? i : random() % LIVE, size_t(std::exp2(exponent(random)))};
    return steps;
}

template <class Allocate, class Free> double nanoseconds(Allocate allocate, Free free) {
    static const auto steps = script();
    void *live[LIVE];
    for (size_t i = 0; i < LIVE; i++) live[i] = allocate(steps[i].bytes);
    auto started = std::chrono::steady_clock::now();
    for (size_t i = LIVE; i < steps.size(); i++) {
        free(live[steps[i].slot]);
        live[steps[i].slot] = allocate(steps[i].bytes);
    }
    std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - started;
    for (void *buffer : live) free(buffer);
    return taken.count() / PAIRS;
}

void check(int status) {
    if (status != VRAMSCOPE_OK) throw std::runtime_error(vramscope_last_error());
}

}  // namespace

extern "C" double time_pytorch() {
    namespace theirs = c10::cuda::CUDACachingAllocator;
    return nanoseconds([](size_t bytes) { return theirs::raw_alloc(bytes); },
                       [](void *buffer) { theirs::raw_delete(buffer); });
}

extern "C" double time_ours() {
    auto allocate = [](size_t bytes) {
        void *buffer;
        check(vramscope_alloc(&buffer, bytes, 0, nullptr));
        return buffer;
    };
    return nanoseconds(allocate, [](void *buffer) { check(vramscope_free(buffer, 0)); });
}
