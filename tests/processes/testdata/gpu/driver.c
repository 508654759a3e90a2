/* Stands in for libcuda.so.1. It shows MOCK_GPUS cards, and says what is asked of their pools. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint64_t reserved = 3000;

int cuInit(unsigned flags) { return flags != 0; }

int cuDeviceGetCount(int *count) {
    *count = atoi(getenv("MOCK_GPUS"));
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return 0;
}

int cuDeviceGetDefaultMemPool(intptr_t *pool, int device) {
    *pool = 100 + device;
    return 0;
}

int cuMemPoolSetAttribute(intptr_t pool, int attribute, uint64_t *value) {
    return !(pool >= 100 && attribute == 4 && *value == UINT64_MAX);
}

int cuMemPoolGetAttribute(intptr_t pool, int attribute, uint64_t *value) {
    *value = attribute == 5 ? reserved : 1000;
    return !(pool >= 100 && (attribute == 5 || attribute == 7));
}

int cuMemPoolTrimTo(intptr_t pool, size_t keep) {
    reserved = 1000;
    return !(pool >= 100 && keep == 0);
}
