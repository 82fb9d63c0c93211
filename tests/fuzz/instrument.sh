#!/bin/bash
# Cargo runs rustc through this for the workspace's own crates, so the dependencies' ordinary builds are reused.
[[ " $* " == *" --target "* ]] || exec "$@"
# libFuzzer hooks memcmp through the dynamic linker, so this one program is not static.
exec "${@/+crt-static/-crt-static}" -C opt-level=1 -C debug-assertions=on -C passes=sancov-module \
    -C llvm-args=-sanitizer-coverage-level=4 \
    -C llvm-args=-sanitizer-coverage-inline-8bit-counters \
    -C llvm-args=-sanitizer-coverage-pc-table \
    -C llvm-args=-sanitizer-coverage-trace-compares
