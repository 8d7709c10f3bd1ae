find_package(Catch2 QUIET)
if(NOT Catch2_FOUND)
  include(FetchContent)
  FetchContent_Declare(Catch2 GIT_REPOSITORY https://github.com/catchorg/Catch2.git GIT_TAG v2.13.10
                       GIT_SHALLOW ON)
  FetchContent_MakeAvailable(Catch2)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(native_tests ${sources})
target_include_directories(native_tests PRIVATE .)
target_compile_options(native_tests PRIVATE -O1)
if(SARDONYX_PRECOMPILE)
  target_precompile_headers(native_tests PRIVATE ${SARDONYX_COMMON_HEADERS} testing.h)
endif()
# Catch2's runner is long to optimise, and defines what the other files only declare.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)
target_link_libraries(native_tests PRIVATE sardonyx_engine Catch2::Catch2)
