// The most that one core can compute and read. peaks.py builds this for the vectors in use.
#include <stddef.h>

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

// Enough sums to hide the latency of a multiply-add, and few enough for sixteen registers.
enum { SUMS = 12, STREAMS = 4 };

// multiply_add returns the number of floating-point operations that it did.
double multiply_add(long steps, float factor, float *result) {
	vector sums[SUMS], by = (vector){0} + factor;
	for (int i = 0; i < SUMS; i++) sums[i] = by + (float)i;
	for (long step = 0; step < steps; step++) {
#pragma GCC unroll 16
		for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * by + by;
	}
	for (int i = 1; i < SUMS; i++) sums[0] += sums[i];
	for (size_t lane = 0; lane < VECTOR_BYTES / sizeof(float); lane++) *result += sums[0][lane];
	return 2.0 * steps * SUMS * VECTOR_BYTES / sizeof(float);
}

// read_all sums aligned memory. Several streams keep more loads in flight than one does.
float read_all(const vector *memory, size_t bytes) {
	size_t length = bytes / sizeof(vector) / STREAMS;
	vector sums[STREAMS] = {0};
	for (size_t at = 0; at < length; at++) {
#pragma GCC unroll 16
		for (int i = 0; i < STREAMS; i++) sums[i] += memory[i * length + at];
	}
	float total = 0;
	for (int i = 0; i < STREAMS; i++)
		for (size_t lane = 0; lane < VECTOR_BYTES / sizeof(float); lane++) total += sums[i][lane];
	return total;
}
