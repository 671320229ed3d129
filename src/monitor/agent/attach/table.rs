//! The table of words that follows the payload's code, through which the monitor and the new thread talk.

/// The agent's source comes this far after the table's start.
pub const LENGTH: usize = 4096;

// The places of its words, in bytes.
pub const TOKEN: usize = 0;
pub const STATE: usize = 8;
pub const THREAD_ID: usize = 16;
pub const SIZE: usize = 24;
pub const SYSTEM_CALL: usize = 32;
pub const HAS_KNOWN_COLLECTOR: usize = 40;
pub const FUNCTIONS: usize = 48;
/// The native part's place after the table's start, its length, and the function that loads it.
pub const LIBRARY: usize = FUNCTIONS + 8 * (FROM_LIBC.len() + FROM_PYTHON.len() + 1);
pub const LIBRARY_LENGTH: usize = LIBRARY + 8;
pub const DLOPEN: usize = LIBRARY + 16;
/// The folder of the job's descriptors, and then slashes. The thread writes its memfd's number over the last of those.
pub const PATH: usize = 2048;
pub const PATH_END: usize = PATH + 48;
pub const ANSWER: usize = 256;
pub const ANSWER_LIMIT: usize = 1024;

/// In the collector's record of its youngest generation, the count follows the list's head and the threshold.
pub const COUNT: usize = 20;
/// Far more new objects than are made before the agent's `collector` takes over.
pub const HEADROOM: i32 = 1 << 16;

// The values of STATE, after 0.
pub const ANSWERED: u64 = 1;
pub const NOT_RUNNING: u64 = 2;
pub const RAISED: u64 = 3;
pub const NO_PYTHON: u64 = 4;

/// What the code calls, in the order of its table. Every CPython from 3.8 on exports them all, and without one they are 0.
pub const FROM_LIBC: [&str; 2] = ["pthread_self", "pthread_detach"];
pub const FROM_PYTHON: [&str; 14] = [
    "Py_IsInitialized",
    "PyGILState_Ensure",
    "PyDict_New",
    "PyRun_StringFlags",
    "PyErr_Clear",
    "PyDict_GetItemString",
    "PyBytes_AsString",
    "Py_DecRef",
    "PyGILState_Release",
    "PyThreadState_Get",
    "PyImport_GetModuleDict",
    "PyObject_GC_UnTrack",
    "PyObject_GC_Track",
    "PyDict_SetItemString",
];
pub const FROM_NEWER_PYTHON: &str = "PyThreadState_EnterTracing";
