/* The kernel library's operators, called by name. */
#include "expect.h"

int main(void) {
    mosaic_device *device;
    mosaic_stream *stream;
    mosaic_operators *operators;
    mosaic_memory *memory;
    OK(mosaic_device_open(NULL, &device));
    OK(mosaic_stream_create(device, &stream));
    OK(mosaic_operators_open(device, NULL, &operators));
    OK(mosaic_memory_alloc(stream, 64, &memory));
    float *x = mosaic_memory_address(memory), *y = x + 8, got[8];
    const float values[8] = {3, 3, -3, 3, 0, 0, 0, 8};
    const size_t shape[] = {2, 4}, other[] = {4, 2};
    OK(mosaic_memory_write(stream, memory, 0, values, sizeof values));

    mosaic_argument arguments[] = {
        {"y", mosaic_tensor(MOSAIC_F32, y, 2, shape), NULL},
        {"x", mosaic_tensor(MOSAIC_F32, x, 2, shape), NULL},
        {"epsilon", mosaic_f32(7), NULL},
    };
    OK(mosaic_operators_call(operators, "rms_norm", stream, arguments, 3));
    OK(mosaic_memory_read(stream, got, memory, sizeof values, sizeof got));
    EXPECT(got[0] > 0.7499f && got[0] < 0.7501f && got[2] == -got[0] && got[4] == 0);

    INVALID(mosaic_operators_call(operators, "rms", stream, arguments, 3), "there is no operator `rms`");
    INVALID(mosaic_operators_call(operators, "softmax", stream, arguments, 3), "there is no parameter `epsilon`");
    INVALID(mosaic_operators_call(operators, "softmax", stream, arguments + 1, 1), "`y` must be given");
    arguments[2].text = "small";
    INVALID(mosaic_operators_call(operators, "rms_norm", stream, arguments, 3), "`epsilon` must be a number");
    arguments[0].value.shape = other;
    INVALID(mosaic_operators_call(operators, "softmax", stream, arguments, 2), "`y` has the shape [4, 2]");
    arguments[0].value = arguments[1].value;
    INVALID(mosaic_operators_call(operators, "softmax", stream, arguments, 2), "`y` is written, and overlaps `x`");
    FAILS(mosaic_operators_open(device, "absent.so", &operators), MOSAIC_ERROR_INVALID_ARTIFACT, "absent.so");

    mosaic_operators_free(operators);
    mosaic_memory_free(memory);
    mosaic_stream_free(stream);
    mosaic_device_free(device);
    puts("passed");
    return 0;
}
