/* Preloaded into the monitor, this stops it at one step of attaching.
 *
 * The moments just before and just after each `ptrace` and each write to another process are counted
 * from 0. At moment $STEP the monitor kills itself. With $STEP_SIGNAL it first sends that signal to the
 * borrowed thread of process $STEP_JOB, and then goes on unless $STEP_DIES is set. With $STEP_OWN_SIGNAL it
 * sends that one to itself, and goes on. A run that gets to its step creates the file `reached`.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int moments;
static pid_t borrowed;

static void moment(void) {
    if (!borrowed || moments++ != atoi(getenv("STEP"))) return;
    int error = errno;
    const char *signal = getenv("STEP_SIGNAL");
    close(creat("reached", 0600));
    if (signal) syscall(SYS_tgkill, atoi(getenv("STEP_JOB")), borrowed, atoi(signal));
    if (getenv("STEP_OWN_SIGNAL")) kill(getpid(), atoi(getenv("STEP_OWN_SIGNAL")));
    else if (!signal || getenv("STEP_DIES")) raise(SIGKILL);
    errno = error;
}

long ptrace(int request, pid_t thread, void *address, void *data) {
    borrowed = thread;
    moment();
    long result = ((long (*)(int, pid_t, void *, void *))dlsym(RTLD_NEXT, "ptrace"))(request, thread, address, data);
    moment();
    return result;
}

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t place) {
    moment();
    ssize_t result = syscall(SYS_pwrite64, file, bytes, count, place);
    moment();
    return result;
}
