/* Kernels for $arch, written by finfarm. Link with $library.
 *
 * Each function enqueues its work on `stream`, on the current device, and returns at once. It may be called from any
 * thread, and during a graph's capture. Calls that can overlap need separate workspaces. The status is 0, a positive
 * error code of the driver's, or one of the FINFARM_ errors.
 */
#ifndef FINFARM_${prefix}_H
#define FINFARM_${prefix}_H

#include <stddef.h>
#include <stdint.h>

#define FINFARM_WRONG_ARCH (-1)            /* the device is not of the arch that these were built for */
#define FINFARM_BAD_POINTER (-2)           /* a pointer is null, or less aligned than stated below */
#define FINFARM_TOO_FEW_COMPUTE_UNITS (-3) /* the kernel needs a larger card of this arch */
#define FINFARM_CANNOT_CAPTURE (-4)        /* this HIP runtime would leave the kernel out of a graph */
#define FINFARM_OUT_OF_MEMORY (-5)
#define FINFARM_BAD_SIZE (-6)              /* the sizes are beyond a dynamic kernel's limits, or leave no output */

#ifdef __cplusplus
extern "C" {
#endif

$declarations
#ifdef __cplusplus
}
#endif

#endif
