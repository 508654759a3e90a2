//go:build cpython

/* Ctrl-C and fork: what reaches the process from outside a call. */
#include "module.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>

atomic_int needs_attention;
int is_forked;
uint32_t mcpy_interrupted;

static PyObject *get_signal, *default_handler;
static void (*python_handler)(int);
static atomic_int handlers_running;

/* Python hears first, so that a KeyboardInterrupt is waiting when the op stops. */
static void on_interrupt(int number) {
    handlers_running++;
    needs_attention |= SIGNALLED;
    python_handler(number);
    __atomic_store_n(&mcpy_interrupted, 1, __ATOMIC_SEQ_CST);
    handlers_running--;
}

int may_watch_interrupts(void) {
    struct sigaction now;
    if (sigaction(SIGINT, NULL, &now) < 0 || now.sa_flags & SA_SIGINFO) return 0;
    /* Any handler but the first that we met may pass the signal on to ours, and so round for ever. */
    return python_handler ? now.sa_handler == python_handler : now.sa_handler != SIG_DFL && now.sa_handler != SIG_IGN;
}

/* signal.signal takes our handler off, so it stands only in front of the one that is sure to raise. */
void watch_interrupts(void) {
    struct sigaction action;
    PyObject *handler = PyObject_CallFunction(get_signal, "i", SIGINT);
    if (handler == default_handler && may_watch_interrupts() && sigaction(SIGINT, NULL, &action) == 0) {
        python_handler = action.sa_handler;
        action.sa_handler = on_interrupt;
        action.sa_flags |= SA_ONSTACK;
        sigaction(SIGINT, &action, NULL);
        /* Python alone may have heard a signal since it last looked. */
        needs_attention |= SIGNALLED;
    }
    if (!handler) PyErr_Clear();
    Py_XDECREF(handler);
}

int deliver_interrupt(void) {
    if (!is_main(&thread) || !(needs_attention & SIGNALLED)) return 0;
    do {
        needs_attention &= ~SIGNALLED;
        while (handlers_running) sched_yield();
        __atomic_store_n(&mcpy_interrupted, 0, __ATOMIC_SEQ_CST);
    } while (needs_attention & SIGNALLED);
    return PyErr_CheckSignals();
}

int refuse_if_forked(void) {
    if (!is_forked) return 0;
    PyObject *message = PyUnicode_FromString(
        "fork: meshcast cannot be used in a process that was forked after importing it; "
        "use the spawn start method, as in multiprocessing.get_context(\"spawn\")");
    if (message) raise_error(MC_ERROR_INTERNAL, message);
    Py_XDECREF(message);
    return -1;
}

/* Go's threads do not survive a fork, and may have held its locks. */
static void on_fork(void) {
    is_forked = 1;
    handlers_running = 0;
    needs_attention |= FORKED;
}

static int mark_main_thread(void *unused) {
    thread.root = MCPY_MAIN_SCOPE;
    if (!thread.scope) thread.scope = thread.root;
    watch_interrupts();
    return 0;
}

int watch_process(void) {
    /* The signal module's own getsignal is written in Python, and could run a handler. */
    PyObject *signals = PyImport_ImportModule("_signal");
    get_signal = signals ? PyObject_GetAttrString(signals, "getsignal") : NULL;
    default_handler = get_signal ? PyObject_GetAttrString(signals, "default_int_handler") : NULL;
    Py_XDECREF(signals);
    if (!default_handler) return -1;
    /* A pending call runs on the main thread, whichever thread imports the module. */
    if (pthread_atfork(NULL, NULL, on_fork) || Py_AddPendingCall(mark_main_thread, NULL) < 0) return PyErr_NoMemory(), -1;
    return 0;
}
