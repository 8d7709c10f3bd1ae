# Drivers are built once. The loops in each isa/ folder are built once for each instruction set, in its own namespace.
file(GLOB_RECURSE drivers CONFIGURE_DEPENDS *.cpp)
set(loops ${drivers})
list(FILTER loops INCLUDE REGEX "/isa/[^/]+$")
list(REMOVE_ITEM drivers ${loops})
sardonyx_layer(sardonyx_cpu GLOB ${drivers})

# For Arm, GCC would hoist a tile's loads before it allocates registers, and then spill the sums.
sardonyx_layer(sardonyx_cpu_baseline FREESTANDING GLOB ${loops}
               OPTIONS $<$<AND:$<CXX_COMPILER_ID:GNU>,$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},aarch64>>:-fno-schedule-insns>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # isa.cpp checks for the same features. Without the tuning, GCC splits unaligned 256-bit accesses.
  set(avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt -mtune=skylake)
  sardonyx_layer(sardonyx_cpu_avx2 FREESTANDING GLOB ${loops} OPTIONS -DSARDONYX_BUILD_AVX2 ${avx2})
  sardonyx_layer(sardonyx_cpu_avx512 FREESTANDING GLOB ${loops}
                 OPTIONS -DSARDONYX_BUILD_AVX512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl
                         -mprefer-vector-width=512)
endif()
