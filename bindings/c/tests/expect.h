#include <stdio.h>
#include <stdlib.h>

#include "mosaic.h"

#define EXPECT(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n%s\n", __LINE__, #condition, mosaic_last_error()), exit(1)))
#define OK(call) EXPECT((call) == MOSAIC_OK)
#define FAILS(call, status, words) EXPECT((call) == (status) && strstr(mosaic_last_error(), words))
#define INVALID(call, words) FAILS(call, MOSAIC_ERROR_INVALID_ARGUMENT, words)
