/* For LD_PRELOAD: while $STANDIN_DIR/stall exists, user look-ups and opens of a `cmdline` do not return. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void stall(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/stall", getenv("STANDIN_DIR"));
    while (!access(path, F_OK)) usleep(10000);
}

int getpwuid_r(uid_t uid, struct passwd *entry, char *buffer, size_t length, struct passwd **found) {
    stall();
    return ((typeof(&getpwuid_r))dlsym(RTLD_NEXT, "getpwuid_r"))(uid, entry, buffer, length, found);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = flags & O_CREAT ? va_arg(rest, int) : 0;
    va_end(rest);
    if (strstr(path, "/cmdline")) stall();
    return openat(AT_FDCWD, path, flags, mode);
}
