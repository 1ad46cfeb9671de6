/* Preload this to make each open and stat below $SLOW_FOLDER wait 20 ms, as on a distant drive. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void wait_if_slow(const char *path) {
    const char *folder = getenv("SLOW_FOLDER");
    if (folder && !strncmp(path, folder, strlen(folder))) usleep(20000);
}

/* Each of these takes a path and at most two more words, which pass through unchanged. */
#define SLOW(name)                                                 \
    long name(const char *path, long second, long third) {         \
        static long (*real)(const char *, long, long);             \
        if (!real) real = dlsym(RTLD_NEXT, #name);                 \
        wait_if_slow(path);                                        \
        return real(path, second, third);                          \
    }

SLOW(open) SLOW(open64) SLOW(stat) SLOW(stat64) SLOW(opendir)
