/* Calls the host function of `examples/scale.mlir`, compiled ahead of time as docs/embedding.md shows. */
#include <stdio.h>

#include "scale.h"

int main(void) {
    float last;
    if (scale_last(NULL, 2.5f, 1001, &last) != MOSAIC_OK) {
        fprintf(stderr, "%s\n", mosaic_last_error());
        return 1;
    }
    printf("%g\n", last);
    return last != 2500;
}
