option(SARDONYX_CUDA "Build the layer over NVIDIA's driver and libraries, if their headers are found" ON)

# Kernels are compiled at run time, so their text travels inside the library.
file(GLOB kernel_files CONFIGURE_DEPENDS kernels/* simulator/interface.h simulator/prelude.cuh)
foreach(header codes formats scalar)
  list(APPEND kernel_files ${PROJECT_SOURCE_DIR}/cpp/core/${header}.h)
endforeach()
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/cpp "-DFILES=${kernel_files}" -DOUTPUT=${embedded}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS ${kernel_files} embed.cmake
  VERBATIM)

# Only headers are needed: every NVIDIA library is opened on first use.
set(nvidia nvidia/absent/*.cpp)
if(SARDONYX_CUDA)
  find_program(SARDONYX_NVCC nvcc)
  get_filename_component(nvcc_folder ${SARDONYX_NVCC} DIRECTORY)
  find_path(SARDONYX_CUDA_INCLUDE nvrtc.h PATH_SUFFIXES include
            HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH ${nvcc_folder}/.. /usr/local/cuda)
  find_path(SARDONYX_CUDNN_INCLUDE cudnn.h PATH_SUFFIXES include HINTS ENV CUDNN_PATH ${SARDONYX_CUDA_INCLUDE})
  if(SARDONYX_CUDA_INCLUDE AND EXISTS ${SARDONYX_CUDA_INCLUDE}/cuda.h)
    set(nvidia nvidia/*.cpp)
    include_directories(SYSTEM ${SARDONYX_CUDA_INCLUDE})
    if(SARDONYX_CUDNN_INCLUDE)
      include_directories(SYSTEM ${SARDONYX_CUDNN_INCLUDE})
    endif()
    message(STATUS "CUDA headers: ${SARDONYX_CUDA_INCLUDE}; cuDNN's: ${SARDONYX_CUDNN_INCLUDE}")
  else()
    message(STATUS "No CUDA toolkit was found: the cuda target will not be available")
  endif()
endif()

sardonyx_layer(sardonyx_cuda GLOB *.cpp primitives/*.cpp simulator/*.cpp ${nvidia} OPTIONS -O1)
target_sources(sardonyx_cuda PRIVATE ${embedded})
# Whole models spend their simulated time here.
set_source_files_properties(simulator/libraries.cpp simulator/machine.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
