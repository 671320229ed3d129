//! Throws C++ exceptions, which are the only failures that PyTorch accepts from an allocator.
//!
//! It goes through the libraries that PyTorch has loaded, so building needs no C++ compiler.
//! A function here that throws may own nothing that needs dropping: `torch::or_throw` says why.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};

use crate::allocator::loader::symbol;

/// Room for a `c10::Error`, which takes under 200 bytes.
const ERROR_BYTES: usize = 1024;

/// Throws `std::runtime_error`, which Python sees as `RuntimeError`.
///
/// # Safety
///
/// `message` is a C string, and the exception passes through no `catch_unwind`.
pub unsafe fn throw_runtime_error(message: *const c_char) -> ! {
    type Throw = unsafe extern "C-unwind" fn(*const c_char) -> !;
    // SAFETY: this is `std::__throw_runtime_error(const char *)`, which copies the message.
    unsafe {
        if let Some(throw) = symbol::<Throw>("libstdc++.so.6", 0, c"_ZSt21__throw_runtime_errorPKc") {
            throw(message);
        }
        give_up(CStr::from_ptr(message))
    }
}

/// With no C++ runtime the caller is not PyTorch, and nothing could catch an exception.
#[inline(never)]
fn give_up(message: &CStr) -> ! {
    eprintln!("vramscope: {}", message.to_string_lossy());
    std::process::abort()
}

/// Throws `c10::OutOfMemoryError` if this PyTorch exports its parts, else `std::runtime_error`.
///
/// # Safety
///
/// As for [`throw_runtime_error`].
pub unsafe fn throw_out_of_memory(message: *const c_char) -> ! {
    // SAFETY: the caller's promises are those that these need.
    unsafe {
        match OutOfMemoryError::find() {
            Some(class) => class.throw(message),
            None => throw_runtime_error(message),
        }
    }
}

#[repr(C)]
struct SourceLocation {
    function: *const c_char,
    file: *const c_char,
    line: u32,
}

/// The storage of a `std::string`.
type CxxString = [usize; 4];

/// The class adds only a virtual table to `c10::Error`, so its own constructor is not exported.
struct OutOfMemoryError {
    type_info: *const c_void,
    virtual_table: *const *const c_void,
    construct_base: unsafe extern "C-unwind" fn(*mut c_void, SourceLocation, *mut CxxString),
    construct_string: unsafe extern "C-unwind" fn(*mut CxxString, *const c_char, *const u8),
    destroy_string: unsafe extern "C" fn(*mut CxxString),
    allocate: unsafe extern "C" fn(usize) -> *mut c_void,
    throw: unsafe extern "C-unwind" fn(*mut c_void, *const c_void, *const c_void) -> !,
}

/// A symbol of PyTorch's allocator library if that is loaded, or of libc10 or libstdc++, on which it depends.
///
/// # Safety
///
/// As for [`symbol`].
unsafe fn of_c10<T: Copy>(name: &CStr) -> Option<T> {
    // SAFETY: the caller vouches for the type.
    unsafe { symbol("libc10_cuda.so", libc::RTLD_NOLOAD, name) }
}

impl OutOfMemoryError {
    fn find() -> Option<Self> {
        // SAFETY: each mangled name spells out its field's type, and the last two are the C++ ABI's.
        unsafe {
            Some(Self {
                type_info: of_c10(c"_ZTIN3c1016OutOfMemoryErrorE")?,
                virtual_table: of_c10(c"_ZTVN3c1016OutOfMemoryErrorE")?,
                construct_base: of_c10(
                    c"_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
                )?,
                construct_string: of_c10(c"_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEC1EPKcRKS3_")?,
                destroy_string: of_c10(c"_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEED1Ev")?,
                allocate: of_c10(c"__cxa_allocate_exception")?,
                throw: of_c10(c"__cxa_throw")?,
            })
        }
    }

    unsafe fn throw(&self, message: *const c_char) -> ! {
        let place = SourceLocation { function: c"alloc".as_ptr(), file: c"vramscope".as_ptr(), line: 0 };
        let mut text = CxxString::default();
        let text = &raw mut text;
        // SAFETY: these are the steps of a C++ `throw`. An object points two words into its virtual
        // table, where a class derived from `std::exception` has its destructor.
        unsafe {
            let (error, methods) = ((self.allocate)(ERROR_BYTES), self.virtual_table.add(2));
            (self.construct_string)(text, message, &0);
            (self.construct_base)(error, place, text);
            (self.destroy_string)(text);
            error.cast::<*const *const c_void>().write(methods);
            (self.throw)(error, self.type_info, *methods)
        }
    }
}
