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
sardonyx_precompile(native_tests)
target_link_libraries(native_tests PRIVATE sardonyx_engine Catch2::Catch2)
