//go:build cpython

/* What a thread owns: its scope, and its stack. */
#include "module.h"

#include <pthread.h>

void replace_scope(mc_handle next) {
    mc_handle previous = thread.scope;
    thread.scope = next ? next : thread.root;
    if (previous != thread.root) release_now(&previous, 1);
}

/* At exit and after a fork, one thread clears the state of all the others. */
static void end_thread(PyObject *capsule) {
    if (PyCapsule_GetPointer(capsule, NULL) != &thread) return;
    thread.is_watched = 0;
    replace_scope(0);
    Py_CLEAR(thread.raised);
}

int watch_thread(void) {
    if (thread.is_watched) return 0;
    PyObject *state = PyThreadState_GetDict();
    PyObject *capsule = state ? PyCapsule_New(&thread, NULL, end_thread) : PyErr_NoMemory();
    thread.is_watched = capsule && PyDict_SetItemString(state, "meshcast", capsule) == 0;
    Py_XDECREF(capsule);
    return thread.is_watched ? 0 : -1;
}

/* Python's recursion limit can be raised, and knows nothing of C's stack or Go's. */
#define MAX_CALLBACK_DEPTH 1000
#define STACK_RESERVE (256 << 10)

/* Returns the address below which too little of the stack is left, or 1 if that is unknown. */
static uintptr_t find_stack_floor(void) {
    void *low = NULL;
    size_t size = 0;
#ifdef __linux__
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
        pthread_attr_getstack(&attributes, &low, &size);
        pthread_attr_destroy(&attributes);
    }
#endif
    return low ? (uintptr_t)low + (size / 2 < STACK_RESERVE ? size / 2 : STACK_RESERVE) : 1;
}

int check_callback_depth(void) {
    if (!thread.stack_floor) thread.stack_floor = find_stack_floor();
    /* A coroutine library may run us on a stack of its own, far from the thread's. */
    uintptr_t overdrawn = thread.stack_floor - (uintptr_t)__builtin_frame_address(0);
    if (thread.callback_depth <= MAX_CALLBACK_DEPTH && overdrawn > STACK_RESERVE) return 0;
    PyErr_SetString(PyExc_RecursionError, "hooks, Functions and custom ops call each other too deeply");
    return -1;
}
