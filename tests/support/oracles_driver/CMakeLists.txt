cmake_minimum_required(VERSION 3.21)
project(llama_oracle C CXX)
set(CMAKE_CXX_STANDARD 17)

set(BUILD_SHARED_LIBS OFF)
set(GGML_OPENMP OFF CACHE BOOL "")
set(LLAMA_BUILD_MTMD ON CACHE BOOL "" FORCE)
add_subdirectory(${LLAMA_SOURCE} llama EXCLUDE_FROM_ALL)

# Only the arithmetic is optimised, which halves the build. Never time this program.
target_compile_options(llama PRIVATE -O0)
target_compile_options(ggml PRIVATE -O0)
target_compile_options(ggml-base PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)

file(GLOB jinja ${LLAMA_SOURCE}/common/jinja/*.cpp)
add_executable(llama-oracle main.cpp ${jinja} ${LLAMA_SOURCE}/common/json.cpp ${LLAMA_SOURCE}/common/unicode.cpp)
target_include_directories(llama-oracle PRIVATE ${LLAMA_SOURCE}/common ${LLAMA_SOURCE}/vendor)
target_compile_options(llama-oracle PRIVATE -O0)
target_link_libraries(llama-oracle llama)

# It is a program of its own, so that only the tests of images wait for libmtmd.
add_executable(mtmd-oracle EXCLUDE_FROM_ALL mtmd.cpp)
target_include_directories(mtmd-oracle PRIVATE ${LLAMA_SOURCE}/vendor)
target_compile_options(mtmd PRIVATE -O0)
target_compile_options(mtmd-oracle PRIVATE -O0)
target_link_libraries(mtmd-oracle mtmd)

foreach(target llama llama-oracle mtmd)
  target_precompile_headers(${target} PRIVATE <algorithm> <functional> <map> <memory> <set> <sstream> <unordered_map>)
endforeach()
