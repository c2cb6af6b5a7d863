/* The shared state, and how a fatal error is reported. */
#include "transport.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct transport transport = {.lock = OPAL_MUTEX_STATIC_INIT};

void fail(opal_proc_t *proc, const char *format, ...)
{
    char text[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    SAY("btl", "%s", text);
    /* Open MPI would take the text for a format. */
    if (transport.on_error)
        transport.on_error(&transport.module, MCA_BTL_ERROR_FLAGS_FATAL, proc, "the pinpool btl cannot go on");
    exit(EXIT_FAILURE);
}
