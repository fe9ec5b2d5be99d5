# Links a timer against a finished build of llama.cpp, static or shared, which is left as it is.
#   cmake -S . -B out -DLLAMA_BUILD=/path/to/llama.cpp/build
# With -DIMAGES=ON it is mtmd_timer.cpp, which also needs that build's libmtmd.
cmake_minimum_required(VERSION 3.24)
project(llama_timer CXX)

load_cache("${LLAMA_BUILD}" READ_WITH_PREFIX THEIR_ llama.cpp_SOURCE_DIR llama.cpp_BINARY_DIR
           BUILD_SHARED_LIBS CMAKE_CUDA_COMPILER GGML_CUDA GGML_CUDA_NO_VMM GGML_OPENMP_ENABLED NCCL_LIBRARY)
# A tree that was moved after its build still has the old place in its cache.
find_path(source include/llama.h PATHS "${LLAMA_BUILD}/.." "${THEIR_llama.cpp_SOURCE_DIR}" NO_DEFAULT_PATH REQUIRED)

if(IMAGES)
    add_executable(llama-timer mtmd_timer.cpp)
    target_include_directories(llama-timer PRIVATE "${source}/tools/mtmd")
    set(libraries mtmd)
else()
    add_executable(llama-timer timer.cpp)
endif()
target_compile_features(llama-timer PRIVATE cxx_std_17)
target_include_directories(llama-timer PRIVATE "${source}/include" "${source}/ggml/include")

if(THEIR_BUILD_SHARED_LIBS)
    foreach(name ${libraries} llama ggml ggml-base)
        target_link_libraries(llama-timer PRIVATE "${LLAMA_BUILD}/bin/lib${name}${CMAKE_SHARED_LIBRARY_SUFFIX}")
    endforeach()
    return()
endif()

# Archives do not record what they need, so this repeats llama.cpp's own link line for the CPU and CUDA.
find_path(built src/libllama.a PATHS "${LLAMA_BUILD}" "${THEIR_llama.cpp_BINARY_DIR}" NO_DEFAULT_PATH REQUIRED)
set(ggml "${built}/ggml/src")
if(IMAGES)
    file(GLOB vendored "${built}/vendor/hash/*.a")
    target_link_libraries(llama-timer PRIVATE "${built}/tools/mtmd/libmtmd.a" ${vendored})
endif()
target_link_libraries(llama-timer PRIVATE "${built}/src/libllama.a" "${ggml}/libggml.a" "${ggml}/libggml-cpu.a")
if(THEIR_GGML_CUDA)
    cmake_path(GET THEIR_CMAKE_CUDA_COMPILER PARENT_PATH CUDAToolkit_ROOT)
    find_package(CUDAToolkit REQUIRED)
    target_link_libraries(llama-timer PRIVATE "${ggml}/ggml-cuda/libggml-cuda.a" CUDA::cudart CUDA::cublas CUDA::cublasLt)
    if(NOT THEIR_GGML_CUDA_NO_VMM)
        target_link_libraries(llama-timer PRIVATE CUDA::cuda_driver)
    endif()
    if(THEIR_NCCL_LIBRARY)
        target_link_libraries(llama-timer PRIVATE "${THEIR_NCCL_LIBRARY}")
    endif()
endif()
find_package(Threads REQUIRED)
target_link_libraries(llama-timer PRIVATE "${ggml}/libggml-base.a" Threads::Threads ${CMAKE_DL_LIBS})
if(THEIR_GGML_OPENMP_ENABLED)
    find_package(OpenMP REQUIRED)
    target_link_libraries(llama-timer PRIVATE OpenMP::OpenMP_CXX)
endif()
