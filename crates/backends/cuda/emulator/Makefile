# Builds the emulator into $(OUT), against the headers of NVIDIA's wheels in $(SITE_PACKAGES).
# `scripts/cuda-emulator` runs this.

# NVIDIA's headers include `crt/host_defines.h`, which of PyTorch's requirements only Triton has.
INCLUDES = nvidia/cu13/include nvidia/cudnn/include triton/backends/nvidia/include
CXXFLAGS = -std=c++17 -O2 -fPIC -fno-semantic-interposition -fno-strict-aliasing -Wall -Wextra \
	-MMD -MP $(INCLUDES:%=-isystem $(SITE_PACKAGES)/%)
OBJECTS = $(patsubst %.cpp,$(OUT)/%.o,$(wildcard *.cpp libraries/*.cpp))
LIBRARIES = libcuda.so.1 libnvidia-ml.so.1 libnvrtc.so.13 libcublasLt.so.13 libcudnn.so.9

all: $(LIBRARIES:%=$(OUT)/%) $(OUT)/kernel.h

# All are one file, so that they share the card.
$(LIBRARIES:%=$(OUT)/%): | $(OUT)/libemulator.so
	ln -sf libemulator.so $@

$(OUT)/libemulator.so: $(OBJECTS)
	$(CXX) -shared -Wl,-Bsymbolic,-z,defs -o $@.new $^ -ldl -pthread
	mv $@.new $@

$(OUT)/kernel.h: kernel.h
	cp $< $@.new
	mv $@.new $@

$(OUT)/%.o: %.cpp Makefile
	mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -c -o $@ $<

-include $(OBJECTS:.o=.d)
