/* Go assumes the default floating-point mode, but a host's thread may flush denormals, round another way or trap.
 * The linker sends every call into Go, and the start of each of Go's threads, through here. */
#include <pthread.h>
#include <stddef.h>
#include <xmmintrin.h>

enum { DEFAULT_MODE = 0x1f80, RAISED_FLAGS = 0x3f };

static unsigned enter(void) {
    unsigned mode = _mm_getcsr();
    if ((mode & ~RAISED_FLAGS) != DEFAULT_MODE) _mm_setcsr(DEFAULT_MODE);
    return mode;
}

static void leave(unsigned mode) {
    if ((mode & ~RAISED_FLAGS) != DEFAULT_MODE) _mm_setcsr(mode);
}

void __real_crosscall2(void (*function)(void *), void *frame, int size, size_t context);
int __real_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *arg);

#pragma GCC visibility push(hidden)

void __wrap_crosscall2(void (*function)(void *), void *frame, int size, size_t context) {
    unsigned mode = enter();
    __real_crosscall2(function, frame, size, context);
    leave(mode);
}

/* A new thread inherits the mode of the one that starts it. */
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *arg) {
    unsigned mode = enter();
    int failure = __real_pthread_create(thread, attributes, start, arg);
    leave(mode);
    return failure;
}

#pragma GCC visibility pop
