/* What the three components share: their versions, parameters and messages. */
#ifndef PINPOOL_OPENMPI_COMMON_H
#define PINPOOL_OPENMPI_COMMON_H

#include "opal_config.h"

#include "opal/constants.h"
#include "opal/mca/base/mca_base_var.h"
#include "opal/util/output.h"
#include "opal/util/proc.h"

#include <inttypes.h>
#include <pinpool.h>

/* The fields of a component that follow its framework's version. */
#define COMPONENT_NAME_AND_VERSION \
    .mca_component_name = "pinpool", \
    MCA_BASE_MAKE_VERSION(component, OPAL_MAJOR_VERSION, OPAL_MINOR_VERSION, OPAL_RELEASE_VERSION)

#define EXPORTED __attribute__((visibility("default")))

/* Prints a line on standard error, under the component's name and the rank. */
#define SAY(component, format, ...) \
    opal_output(0, "pinpool " component ", rank %" PRIu32 ": " format, OPAL_PROC_MY_NAME.vpid, ##__VA_ARGS__)

/* Registers a parameter whose default is in `storage`, at a level that plain ompi_info shows. */
static inline void add_parameter(const mca_base_component_t *component, const char *name, const char *meaning,
                                 mca_base_var_type_t type, void *storage)
{
    mca_base_component_var_register(component, name, meaning, type, NULL, 0, 0, OPAL_INFO_LVL_1,
                                    MCA_BASE_VAR_SCOPE_READONLY, storage);
}

#endif
