# cmake -B build -DARCH=gfx942 -DCMAKE_BUILD_TYPE=Release && cmake --build build && build/layers
cmake_minimum_required(VERSION 3.18)
project(layers C)

set(ARCH sm_90 CACHE STRING "The GPU to build for")
set(FINFARM finfarm CACHE STRING "The command that runs finfarm")

# Problems that were tuned get their winners. Without --predicted, any other would be an error.
add_custom_command(
    OUTPUT kernels.c kernels.h
    COMMAND ${FINFARM} export --format c --out kernels --arch ${ARCH} --predicted ${PROJECT_SOURCE_DIR}/problems.txt
    DEPENDS problems.txt VERBATIM)
add_custom_command(
    OUTPUT any_size.c any_size.h
    COMMAND ${FINFARM} export --format c --out any_size --arch ${ARCH} --predicted --dynamic
            ${PROJECT_SOURCE_DIR}/any_size.txt
    DEPENDS any_size.txt VERBATIM)

add_executable(layers main.c kernels.c any_size.c)
target_include_directories(layers PRIVATE ${PROJECT_BINARY_DIR})
if(ARCH MATCHES "^gfx")
    target_compile_definitions(layers PRIVATE USE_HIP)
    find_library(DRIVER amdhip64 HINTS $ENV{ROCM_PATH}/lib /opt/rocm/lib REQUIRED)
else()
    find_library(DRIVER NAMES cuda libcuda.so.1 HINTS ENV LD_LIBRARY_PATH REQUIRED)
endif()
find_package(Threads REQUIRED)
target_link_libraries(layers ${DRIVER} Threads::Threads)
