/* Results that stay in the caller's device memory. */
#include "expect.h"

static const char SOURCE[] =
    "func.func @f(%x: tensor<?xf32>) -> (index, tensor<?xf32>) {\n"
    "  %c0 = arith.constant 0 : index\n"
    "  %negated = arith.negf %x : tensor<?xf32>\n"
    "  %y = tensor.concat dim(0) %x, %negated : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>\n"
    "  %count = tensor.dim %y, %c0 : tensor<?xf32>\n"
    "  return %count, %y : index, tensor<?xf32>\n"
    "}\n";

static mosaic_status place(void *memory, size_t position, mosaic_value *tensor) {
    EXPECT(position == 1 && tensor->dtype == MOSAIC_F32 && tensor->rank == 1);
    tensor->as.data = mosaic_memory_address(memory);
    return tensor->shape[0] <= 4 ? MOSAIC_OK : 2;
}

int main(void) {
    mosaic_device *device;
    mosaic_stream *stream;
    mosaic_program *program;
    mosaic_memory *from, *to;
    void *bytes;
    size_t size;
    OK(mosaic_device_open(NULL, &device));
    OK(mosaic_stream_create(device, &stream));
    OK(mosaic_compile(device, "f.mlir", SOURCE, sizeof SOURCE - 1, NULL, &bytes, &size));
    OK(mosaic_program_load(device, bytes, size, &program));
    float got[4];
    OK(mosaic_memory_alloc(stream, sizeof got, &from));
    OK(mosaic_memory_alloc(stream, sizeof got, &to));
    OK(mosaic_memory_write(stream, from, 0, (float[]){1, 2, 3, 4}, sizeof got));

    size_t count = 2;
    mosaic_value x = mosaic_tensor(MOSAIC_F32, mosaic_memory_address(from), 1, &count), results[2];
    results[1] = mosaic_tensor(MOSAIC_F32, mosaic_memory_address(to), 1, (size_t[]){4});
    OK(mosaic_program_call_into(program, "f", stream, &x, 1, results, 2));
    OK(mosaic_memory_read(stream, got, to, 0, sizeof got));
    EXPECT(results[0].as.i64 == 4 && got[0] == 1 && got[1] == 2 && got[2] == -1 && got[3] == -2);

    count = 1;
    INVALID(mosaic_program_call_into(program, "f", stream, &x, 1, results, 2), "has the shape [2], and its memory [4]");
    results[1] = x;
    INVALID(mosaic_program_call_into(program, "f", stream, &x, 1, results, 2), "overlaps");
    results[1] = mosaic_f32(0);
    INVALID(mosaic_program_call_into(program, "f", stream, &x, 1, results, 2), "result 1 is a tensor");

    OK(mosaic_program_call_placing(program, "f", stream, &x, 1, place, to, results, 2));
    OK(mosaic_memory_read(stream, got, to, 0, sizeof got));
    EXPECT(results[0].as.i64 == 2 && got[0] == 1 && got[1] == -1 && got[3] == -2);
    INVALID(mosaic_program_call_placing(program, "f", stream, &x, 1, NULL, to, results, 2), "`place` is null");
    INVALID(mosaic_program_call_placing(program, "f", stream, &x, 1, place, NULL, results, 2), "null or misaligned");
    count = 3;
    FAILS(mosaic_program_call_placing(program, "f", stream, &x, 1, place, to, results, 2), 2, "no memory for result 1");

    mosaic_free(bytes);
    mosaic_program_free(program);
    mosaic_memory_free(from);
    mosaic_memory_free(to);
    mosaic_stream_free(stream);
    mosaic_device_free(device);
    puts("passed");
}
