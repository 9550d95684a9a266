/* Calls the entries of `entries.mlir`, compiled ahead of time. */
#include "entries.h"
#include "expect.h"

int main(void) {
    OK(entries_insist(NULL, true, 1));
    FAILS(entries_insist(NULL, false, 1), MOSAIC_ERROR_CHECK_FAILED, "the kernel insisted");
    FAILS(entries_insist(NULL, true, 2048), 1, "CUDA_ERROR_INVALID_VALUE");
    OK(entries_insist(NULL, true, 1));

    int8_t a, h[2] = {0, 77};
    int16_t b;
    int32_t c, g;
    int64_t d;
    uint16_t e;
    float f0, f8;
    double f7, f9;
    OK(entries_many(NULL, -1, 0.5f, -2, 1, -3, 2, INT64_MIN, 3, 0x3c00, 4, -6, 5, 6, 7.5, 8.5f, -7, 9.5,
                    &a, &f0, &b, &c, &d, &e, &g, &f7, &f8, h, &f9));
    EXPECT(a == -1 && b == -2 && c == -3 && d == INT64_MIN && e == 0x3c00 && g == -6 && h[0] == -7 && h[1] == 77);
    EXPECT(f0 == 0.5f && f7 == 7.5 && f8 == 8.5f && f9 == 9.5);

    mosaic_device *device;
    mosaic_stream *stream;
    mosaic_memory *memory;
    OK(mosaic_device_open(NULL, &device));
    OK(mosaic_stream_create(device, &stream));
    mosaic_device_free(device);
    OK(mosaic_memory_alloc_pinned(stream, 16, &memory));

    float *x = mosaic_memory_address(memory);
    mosaic_value tensor = mosaic_tensor(MOSAIC_F32, x, 1, (size_t[]){3}), copy;
    OK(entries_fill(stream, 1.5f, &tensor));
    OK(mosaic_stream_synchronize(stream));
    EXPECT(x[0] == 1.5f && x[2] == 1.5f && x[3] == 0);
    INVALID(entries_fill(stream, 1.5f, NULL), "argument 1");

    OK(mosaic_memory_write(stream, memory, 0, "abcdef", 6));
    tensor = mosaic_tensor(MOSAIC_I8, x, 2, (size_t[]){3, 2});
    OK(entries_copy(stream, &tensor, &copy));
    EXPECT(memcmp(copy.as.data, "abcdef", 6) == 0);
    mosaic_free(copy.as.data);
    tensor.strides = (ptrdiff_t[]){1, 3};
    OK(entries_copy(stream, &tensor, &copy));
    EXPECT(copy.dtype == MOSAIC_I8 && copy.rank == 2 && copy.shape[0] == 3 && memcmp(copy.as.data, "adbecf", 6) == 0);
    mosaic_free(copy.as.data);
    INVALID(entries_copy(stream, &tensor, NULL), "result 0");
    INVALID(entries_fill(stream, 1.5f, &tensor), "expected f32[?]");

    mosaic_stream_free(stream);
    mosaic_memory_free(memory);
    puts("passed");
}
