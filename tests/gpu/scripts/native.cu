// A C++ program with no allocator. Each line of input is a command, and is answered with a line of JSON.
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <poll.h>

#include <chrono>
#include <iostream>
#include <stdexcept>
#include <vector>

constexpr size_t MIB = 1 << 20;
std::vector<void *> frames;
std::vector<cublasHandle_t> handles;

__global__ void stir(unsigned *data, unsigned seed) { data[threadIdx.x] = seed * 2654435761u + threadIdx.x; }

__global__ void deep(unsigned *data, int count) {
    volatile unsigned local[2000];
    for (int i = 0; i < count; i++) local[i] = i;
    *data = local[count / 2];
}

namespace video {
__attribute__((noinline)) bool keep_frame(size_t bytes) {
    void *frame;
    if (cudaMalloc(&frame, bytes) != cudaSuccess) return false;
    frames.push_back(frame);
    return true;
}
}  // namespace video

__attribute__((noinline)) void open_session() {
    cublasHandle_t handle;
    cublasCreate(&handle);
    handles.push_back(handle);
}

// Allocates, computes and frees, for this many rounds or with 0 until there is input.
void churn(long rounds) {
    unsigned sum = 0, host[256];
    pollfd input = {0, POLLIN};
    long round = 0;
    for (; rounds ? round < rounds : !poll(&input, 1, 0); round++) {
        unsigned *data;
        if (cudaMalloc(&data, (2 + round % 7 * 2) * MIB) != cudaSuccess) throw std::runtime_error("cudaMalloc");
        stir<<<1, 256>>>(data, sum + round);
        cudaMemcpy(host, data, sizeof host, cudaMemcpyDeviceToHost);
        sum = host[round % 256];
        cudaFree(data);
    }
    unsigned expected = 0;
    for (long each = 0; each < round; each++) expected = (expected + unsigned(each)) * 2654435761u + each % 256;
    std::cout << "{\"rounds\": " << round << ", \"is_right\": " << (sum == expected ? "true" : "false") << "}" << std::endl;
}

double microseconds_to_allocate(long count) {
    auto started = std::chrono::steady_clock::now();
    for (long each = 0; each < count; each++) video::keep_frame(2 * MIB);
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - started).count() / count;
}

int main() {
    std::string command;
    for (long number; std::cin >> command >> number;) {
        double value = 1;
        if (command == "frame") value = video::keep_frame(number * MIB);
        if (command == "time") value = microseconds_to_allocate(number);
        if (command == "session") open_session();
        if (command == "deep") deep<<<1, 1>>>((unsigned *)frames[0], number), cudaDeviceSynchronize();
        if (command == "limit") cudaDeviceSetLimit(cudaLimitStackSize, number);
        if (command == "exit") return number;
        if (command == "throw") throw std::runtime_error("out of memory");
        if (command == "free") {
            for (void *frame : frames) cudaFree(frame);
            for (cublasHandle_t handle : handles) cublasDestroy(handle);
            frames.clear(), handles.clear();
        }
        if (command == "churn") churn(number);
        else std::cout << value << std::endl;
    }
}
