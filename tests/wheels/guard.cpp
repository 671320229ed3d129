// PyTorch reports out-of-memory with a C++ exception, which would end the process on reaching ctypes.
#include <cstdint>
#include <exception>
#include <string>

using Word = std::uintptr_t;

// Calls a function of up to three integer arguments. Returns what it threw, or null.
extern "C" const char *guarded(Word (*function)(Word, Word, Word), Word a, Word b, Word c, Word *result) {
    static thread_local std::string message;
    try {
        *result = function(a, b, c);
        return nullptr;
    } catch (const std::exception &error) {
        message = error.what();
        return message.c_str();
    }
}
