//! The Metal driver, for Apple silicon and macOS 13 or later. The GPU works in the host's memory, so nothing is copied.
//!
//! Kernels get addresses, as on CUDA, and not bound buffers. So each encoder declares all buffers as in use, which
//! keeps them resident and orders one command buffer's work after the last one's.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_foundation::{NSError, NSString, ns_string};
use objc2_metal::{
    MTLBuffer, MTLCommandBuffer, MTLCommandBufferStatus, MTLCommandEncoder, MTLCommandQueue, MTLCompileOptions,
    MTLComputeCommandEncoder, MTLComputePipelineState, MTLCreateSystemDefaultDevice, MTLDevice, MTLGPUFamily,
    MTLLanguageVersion, MTLLibrary, MTLResource, MTLResourceOptions, MTLResourceUsage, MTLSize,
};

use super::driver::{Address, Driver, Launch, Room, Traits};
use crate::parallel::in_parallel;
use crate::{Bank, Device, Error, Matrix, Memory, Result};

// Without this framework, a program that has no window gets no default device.
#[link(name = "CoreGraphics", kind = "framework")]
unsafe extern "C" {}

/// A buffer that wraps memory must start and end at a page boundary. This is the page of Apple silicon.
const PAGE: usize = 16384;
/// Metal does not tell the number of GPU cores. Too high a guess only makes blocks smaller.
const UNITS: usize = 128;
/// About those of one product of a long prompt.
const MOST_THREADS: usize = 1 << 23;

type Object<T> = Retained<ProtocolObject<T>>;

pub struct Metal {
    device: Object<dyn MTLDevice>,
    queue: Object<dyn MTLCommandQueue>,
    pipelines: Vec<Object<dyn MTLComputePipelineState>>,
    /// Those that kernels only read, and those that they also write.
    buffers: [Vec<Object<dyn MTLBuffer>>; 2],
    running: Vec<Object<dyn MTLCommandBuffer>>,
    busy_s: f64,
    /// The pages under the buffers, which are dropped after them.
    wrapped: Vec<Arc<Memory>>,
}

// SAFETY: buffers and command buffers may move between threads, as long as one thread at a time uses them.
unsafe impl Send for Metal {}

fn failure(error: Retained<NSError>) -> Error {
    Error(format!("Metal: {}", error.localizedDescription()))
}

impl Metal {
    pub fn new() -> Result<Metal> {
        // GPU addresses came with macOS 13. Apple7 is the M1, which has the SIMD-group reductions.
        let suits = |device: &Object<dyn MTLDevice>| {
            cfg!(target_arch = "aarch64")
                && objc2::available!(macos = 13.0)
                && device.supportsFamily(MTLGPUFamily::Apple7)
        };
        let device = MTLCreateSystemDefaultDevice().filter(suits);
        let device = device.ok_or_else(|| Error("it needs Apple silicon and macOS 13 or later".into()))?;
        let queue = device.newCommandQueue().ok_or_else(|| Error("Metal has no command queue to give".into()))?;
        Ok(Metal {
            device,
            queue,
            pipelines: Vec::new(),
            buffers: Default::default(),
            running: Vec::new(),
            busy_s: 0.0,
            wrapped: Vec::new(),
        })
    }

    fn add(
        &mut self,
        bytes: usize,
        writable: bool,
        make: impl FnOnce(&Self) -> Option<Object<dyn MTLBuffer>>,
    ) -> Result<Address> {
        let limit = self.device.maxBufferLength();
        let Some(buffer) = (bytes <= limit).then(|| make(self)).flatten() else {
            let mib = bytes.div_ceil(1 << 20);
            let limit = limit >> 20;
            return Err(Error(format!(
                "Metal cannot make a buffer of {mib} MiB (at most {limit}); lower `gpu-memory`"
            )));
        };
        let address = buffer.gpuAddress();
        self.buffers[usize::from(writable)].push(buffer);
        Ok(address)
    }

    /// Wraps the pages around `span`, and returns the address of its first byte.
    fn wrap(&mut self, memory: &Arc<Memory>, span: Range<usize>, writable: bool) -> Result<Address> {
        let first = span.start - span.start % PAGE;
        let bytes = (span.end - first).next_multiple_of(PAGE);
        let start = NonNull::new(memory.raw().as_mut_ptr().wrapping_add(first).cast());
        if !self.wrapped.iter().any(|other| Arc::ptr_eq(other, memory)) {
            self.wrapped.push(memory.clone());
        }
        // SAFETY: a mapping is whole pages, and `wrapped` keeps it for as long as the buffer lives.
        let address = self.add(bytes, writable, |metal| unsafe {
            let options = MTLResourceOptions::StorageModeShared;
            metal.device.newBufferWithBytesNoCopy_length_options_deallocator(start?, bytes, options, None)
        })?;
        Ok(address + (span.start - first) as u64)
    }

    fn encode(&self, launches: &[Launch]) -> Option<Object<dyn MTLCommandBuffer>> {
        let commands = self.queue.commandBuffer()?;
        // This encoder is serial: each dispatch sees all that the ones before it wrote.
        let encoder = commands.computeCommandEncoder()?;
        for (buffers, usage) in
            self.buffers.iter().zip([MTLResourceUsage::Read, MTLResourceUsage::Read | MTLResourceUsage::Write])
        {
            let resource = |buffer| {
                NonNull::from(ProtocolObject::<dyn MTLResource>::from_ref::<ProtocolObject<dyn MTLBuffer>>(buffer))
            };
            let mut resources: Vec<_> = buffers.iter().map(|buffer| resource(buffer)).collect();
            if !resources.is_empty() {
                // SAFETY: the list has that many live buffers.
                unsafe {
                    encoder.useResources_count_usage(NonNull::from(&mut resources[..]).cast(), buffers.len(), usage)
                };
            }
        }
        for Launch { kernel, grid, threads, arguments } in launches {
            let size = |[width, height, depth]: [u32; 3]| MTLSize {
                width: width as usize,
                height: height as usize,
                depth: depth as usize,
            };
            encoder.setComputePipelineState(&self.pipelines[*kernel]);
            // SAFETY: Metal copies the bytes, which are at least as many as the kernel's arguments.
            unsafe {
                encoder.setBytes_length_atIndex(NonNull::from(&arguments[..]).cast(), size_of_val(&arguments[..]), 0)
            };
            encoder.dispatchThreadgroups_threadsPerThreadgroup(size(*grid), size([*threads, 1, 1]));
        }
        encoder.endEncoding();
        Some(commands)
    }
}

fn compile(device: &ProtocolObject<dyn MTLDevice>, source: &str) -> Result<Object<dyn MTLComputePipelineState>> {
    let options = MTLCompileOptions::new();
    options.setLanguageVersion(MTLLanguageVersion::Version3_0);
    // Fast math is the default, and would reorder sums. The newer setting for it needs macOS 15.
    #[allow(deprecated)]
    options.setFastMathEnabled(false);
    let library =
        device.newLibraryWithSource_options_error(&NSString::from_str(source), Some(&options)).map_err(failure)?;
    let function = library.newFunctionWithName(ns_string!("run")).ok_or_else(|| Error("Metal lost a kernel".into()))?;
    let pipeline = device.newComputePipelineStateWithFunction_error(&function).map_err(failure)?;
    match pipeline.threadExecutionWidth() {
        32 => Ok(pipeline),
        width => Err(Error(format!("the kernels need SIMD groups of 32, and this GPU has {width}"))),
    }
}

impl Driver for Metal {
    fn traits(&self) -> Traits {
        let shared_bytes = self.device.maxThreadgroupMemoryLength();
        Traits {
            device: Device::Metal,
            units: UNITS,
            shared_bytes,
            ring_bytes: 0,
            tensor_cores: false,
            most_threads: MOST_THREADS,
        }
    }

    fn room(&self) -> Result<Room> {
        let free = self.device.recommendedMaxWorkingSetSize().saturating_sub(self.device.currentAllocatedSize() as u64);
        Ok(Room { free, is_host_memory: true })
    }

    fn allocate(&mut self, bytes: usize) -> Result<Address> {
        self.add(bytes, true, |metal| {
            metal.device.newBufferWithLength_options(bytes.max(1), MTLResourceOptions::StorageModePrivate)
        })
    }

    fn share(&mut self, memory: &Arc<Memory>) -> Result<Address> {
        self.wrap(memory, 0..memory.raw().len(), true)
    }

    /// A buffer is resident as a whole, so one covers only matrices that follow each other.
    fn place(&mut self, weights: &[Matrix]) -> Result<Vec<Address>> {
        let mut order: Vec<_> = weights.iter().enumerate().collect();
        order.sort_by_key(|(_, matrix)| matrix.bytes().as_ptr());
        let (limit, mut addresses) = (self.device.maxBufferLength() - 2 * PAGE, vec![0; weights.len()]);
        let mut rest = &order[..];
        while let Some((_, first)) = rest.first() {
            let joins = |pair: &&[(usize, &Matrix)]| {
                let last = pair[0].1;
                let next = pair[1].1;
                Arc::ptr_eq(&last.memory, &next.memory)
                    && next.offset <= last.span().end + PAGE
                    && next.span().end - first.offset <= limit
            };
            let (run, later) = rest.split_at(1 + rest.windows(2).take_while(joins).count());
            let end = run.iter().fold(0, |end, (_, matrix)| matrix.span().end.max(end));
            let address = self.wrap(&first.memory, first.offset..end, false)?;
            run.iter().for_each(|&(index, matrix)| addresses[index] = address + (matrix.offset - first.offset) as u64);
            rest = later;
        }
        Ok(addresses)
    }

    fn slots(&mut self, bank: &Bank) -> Result<Vec<Address>> {
        bank.iter().map(|(memory, span)| self.wrap(memory, span.clone(), false)).collect()
    }

    fn free(&mut self, address: Address) {
        for buffers in &mut self.buffers {
            buffers
                .retain(|buffer| !(0..buffer.length() as Address).contains(&address.wrapping_sub(buffer.gpuAddress())));
        }
    }

    fn load(&mut self, sources: &[String]) -> Result<()> {
        let device = &*self.device;
        self.pipelines.extend(in_parallel(sources, |source| autoreleasepool(|_| compile(device, source)))?);
        Ok(())
    }

    fn submit(&mut self, launches: &[Launch], _: bool) -> Result<()> {
        // A block that is too large would end the process.
        let fits =
            |launch: &Launch| launch.threads as usize <= self.pipelines[launch.kernel].maxTotalThreadsPerThreadgroup();
        if let Some(launch) = launches.iter().find(|launch| !fits(launch)) {
            return Err(Error(format!("Metal cannot run a kernel with {} threads in a group", launch.threads)));
        }
        let commands = autoreleasepool(|_| self.encode(launches))
            .ok_or_else(|| Error("Metal has no command buffer to give".into()))?;
        commands.commit();
        self.running.push(commands);
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        self.running.iter().for_each(|commands| commands.waitUntilCompleted());
        let seconds = |commands: Object<dyn MTLCommandBuffer>| match commands.status() {
            MTLCommandBufferStatus::Completed => Ok(commands.GPUEndTime() - commands.GPUStartTime()),
            _ => Err(commands.error().map_or_else(|| Error("Metal did not finish its work".into()), failure)),
        };
        self.busy_s += autoreleasepool(|_| self.running.drain(..).map(seconds).sum::<Result<f64>>())?;
        Ok(())
    }

    fn take_busy_s(&mut self) -> f64 {
        std::mem::take(&mut self.busy_s)
    }
}

impl Drop for Metal {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
