cmake_minimum_required(VERSION 3.20)
project(sardonyx LANGUAGES CXX)

option(SARDONYX_PYTHON "Build the Python extension" ON)
option(SARDONYX_TESTS "Build the native tests" OFF)
option(SARDONYX_WERROR "Treat warnings as errors" OFF)
option(SARDONYX_CPU_ONLY "Leave out the cuda and cuda-sim targets" OFF)
# Parsing and instantiating the standard library is most of a small file's compile time. A development build
# goes without these two, for ccache's sake.
string(COMPARE NOTEQUAL "${SKBUILD}" "" is_package_build)  # SKBUILD is 2, which option() takes for OFF.
option(SARDONYX_PRECOMPILE "Use precompiled headers" ${is_package_build})
option(SARDONYX_UNITY "Compile a layer's files together, so that their private names must differ" ${is_package_build})
set(SARDONYX_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()
find_package(Threads REQUIRED)

# Contraction is off because a fused chain must round after every operator; kernels ask for FMA by name.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-psabi
                    -ffp-contract=off -fno-math-errno $<$<BOOL:${SARDONYX_WERROR}>:-Werror>)
set(SARDONYX_COLD -O1 CACHE STRING "For code that runs once per plan, and is built for a quick install")
if(SARDONYX_SANITIZE)
  # Optimising instrumented code takes longer than the tests save by it.
  set(CMAKE_CXX_FLAGS_RELEASE -O1)
  set(SARDONYX_COLD -O0)
  add_compile_options(-fsanitize=${SARDONYX_SANITIZE} -fno-omit-frame-pointer -g1 -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${SARDONYX_SANITIZE})
endif()
include_directories(cpp)

# Layers are object libraries: operators and targets register themselves, and an archive would drop them.
add_library(sardonyx_engine INTERFACE)
target_link_libraries(sardonyx_engine INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

set(SARDONYX_COMMON_HEADERS <algorithm> <atomic> <chrono> <cmath> <deque> <functional> <map> <memory> <mutex>
    <numeric> <optional> <span> <string> <unordered_map> <unordered_set> <variant> <vector>
    ${PROJECT_SOURCE_DIR}/cpp/core/error.h ${PROJECT_SOURCE_DIR}/cpp/ir/graph.h)

# Layers with the same flags share the precompiled header of the first.
function(sardonyx_precompile name flags)
  get_property(owner GLOBAL PROPERTY "sardonyx_header_for_${flags}")
  if(owner)
    target_precompile_headers(${name} REUSE_FROM ${owner})
  else()
    target_precompile_headers(${name} PRIVATE ${SARDONYX_COMMON_HEADERS})
    set_property(GLOBAL PROPERTY "sardonyx_header_for_${flags}" ${name})
  endif()
endfunction()

# Compiles a target's files in batches of this size, or all as one with 0.
function(sardonyx_unity name batch)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${batch}
                        UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
endfunction()

# sardonyx_layer(name GLOB patterns... [OPTIONS flags...] [FREESTANDING]) adds sources to the engine.
# FREESTANDING ones hardly use the standard library.
function(sardonyx_layer name)
  cmake_parse_arguments(LAYER "FREESTANDING" "" "GLOB;OPTIONS" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${LAYER_GLOB})
  if(sources)
    add_library(${name} OBJECT ${sources})
    target_compile_options(${name} PRIVATE ${LAYER_OPTIONS})
    if(SARDONYX_UNITY AND NOT LAYER_FREESTANDING)
      sardonyx_unity(${name} 16)
    endif()
    if(SARDONYX_PRECOMPILE AND NOT LAYER_FREESTANDING)
      sardonyx_precompile(${name} "${LAYER_OPTIONS}")
    elseif(SARDONYX_SANITIZE AND LAYER_FREESTANDING)
      target_compile_options(${name} PRIVATE -O0)  # Unrolled, each file takes a minute.
    endif()
    target_sources(sardonyx_engine INTERFACE $<TARGET_OBJECTS:${name}>)
  endif()
endfunction()

sardonyx_layer(sardonyx_core GLOB cpp/core/*.cpp)
sardonyx_layer(sardonyx_runtime GLOB cpp/runtime/*.cpp)
sardonyx_layer(sardonyx_ir GLOB cpp/ir/*.cpp cpp/ir/fused/*.cpp OPTIONS ${SARDONYX_COLD})
sardonyx_layer(sardonyx_ops GLOB cpp/ops/*.cpp cpp/ops/*/*.cpp OPTIONS ${SARDONYX_COLD})
sardonyx_layer(sardonyx_passes GLOB cpp/passes/*.cpp OPTIONS ${SARDONYX_COLD})
add_subdirectory(cpp/targets/cpu)
if(NOT SARDONYX_CPU_ONLY)
  add_subdirectory(cpp/targets/cuda)
endif()

if(SARDONYX_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
  execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
                  OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(pybind11 CONFIG REQUIRED HINTS ${pybind11_hint})
  file(GLOB bindings CONFIGURE_DEPENDS cpp/bindings/*.cpp)
  if(SARDONYX_CPU_ONLY)
    list(FILTER bindings EXCLUDE REGEX "/cuda\\.cpp$")
  endif()
  pybind11_add_module(_core NO_EXTRAS ${bindings})
  # pybind11 costs each file that includes it ten seconds, so they are compiled as one.
  sardonyx_unity(_core 0)
  target_compile_options(_core PRIVATE ${SARDONYX_COLD})
  target_link_libraries(_core PRIVATE sardonyx_engine Python::NumPy)
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    target_link_options(_core PRIVATE LINKER:--wrap=__gxx_personality_v0)  # See cpp/bindings/gil.cpp.
  endif()
  install(TARGETS _core DESTINATION sardonyx)
  if(NOT SKBUILD AND NOT SARDONYX_SANITIZE)
    # A development build is used in place, with python/ on the module path.
    set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/sardonyx)
  endif()
endif()

if(SARDONYX_TESTS)
  add_subdirectory(tests/native)
endif()
