//! The process's connection to its first CUDA device, and the kernels loaded there. Both last until it exits.

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute::*};
use cudarc::driver::{DriverError, result};

use super::compiler;
use super::compiler::KERNEL_FOLDER;
use super::nvrtc::{Nvrtc, Target};
use crate::gpu::driver::Traits;
use crate::parallel::in_parallel;
use crate::{Error, Result};

/// The first driver that has every call made here.
const OLDEST_DRIVER: i32 = 12080;

impl From<DriverError> for Error {
    fn from(cause: DriverError) -> Error {
        let text = cause.error_string().map_or_else(|_| format!("{:?}", cause.0).into(), |text| text.to_string_lossy());
        Error(format!("CUDA: {text}"))
    }
}

#[derive(Clone, Copy)]
pub struct Handle<T>(pub *mut T);

// SAFETY: the driver's handles may be used from any thread, and its calls lock what they need.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

pub type Function = Handle<sys::CUfunc_st>;

pub struct Context {
    handle: Handle<sys::CUctx_st>,
    pub traits: Traits,
    /// 90 for compute capability 9.0.
    pub architecture: i32,
    /// Whether its memory is the host's, as on Jetson and Spark.
    pub is_integrated: bool,
    /// `CUBIN`, or `PTX` for an older architecture than the GPU's, which the driver then compiles.
    code: &'static str,
    nvrtc: Nvrtc,
    functions: Mutex<HashMap<String, Function>>,
}

pub fn is_present() -> bool {
    static IS_PRESENT: OnceLock<bool> = OnceLock::new();
    // SAFETY: this only tries to load the library. Every other call would panic without it.
    *IS_PRESENT
        .get_or_init(|| unsafe { sys::is_culib_present() } && result::init().is_ok() && result::device::get(0).is_ok())
}

/// The GPU's `own`, unless the environment asks for the kernels of an older one.
fn asked_architecture(own: i32) -> Result<i32> {
    let Ok(text) = std::env::var("PARTICLE_CUDA_ARCH") else { return Ok(own) };
    // Hopper's code runs on nothing else.
    let asked = text.parse().ok().filter(|&asked| asked == own || (75..own.min(90)).contains(&asked));
    asked.ok_or_else(|| Error(format!("PARTICLE_CUDA_ARCH: `{text}` is not 75, 80, 86 or 89, up to this GPU's {own}")))
}

impl Context {
    /// Also makes it the calling thread's context.
    pub fn get() -> Result<&'static Context> {
        static CONTEXT: OnceLock<Result<Context>> = OnceLock::new();
        let context = CONTEXT.get_or_init(Context::new).as_ref().map_err(|cause| Error(cause.0.clone()))?;
        // SAFETY: the context is never released.
        unsafe { result::ctx::set_current(context.handle.0) }?;
        Ok(context)
    }

    fn new() -> Result<Context> {
        if !is_present() {
            return Err(Error("no NVIDIA driver with a GPU was found".into()));
        }
        let device = result::device::get(0)?;
        let mut version = 0;
        // SAFETY: the pointer is valid.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
        // SAFETY: the device exists.
        let attribute = |name| unsafe { result::device::get_attribute(device, name) };
        let own = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let architecture = asked_architecture(own)?;
        if version < OLDEST_DRIVER || architecture < 75 {
            return Err(Error("it needs a driver for CUDA 12.8 and compute capability 7.5, or later ones".into()));
        }
        let nvrtc = Nvrtc::find(Target { driver: version / 1000, architecture })?;
        let units = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        Ok(Context {
            // SAFETY: the device exists.
            handle: Handle(unsafe { result::primary_ctx::retain(device) }?),
            traits: compiler::traits(architecture, units),
            architecture,
            is_integrated: attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            code: if architecture == own { "CUBIN" } else { "PTX" },
            nvrtc,
            functions: Mutex::default(),
        })
    }

    pub fn load(&self, sources: &[String]) -> Result<Vec<Function>> {
        let functions = || self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        let new: Vec<_> = sources.iter().filter(|&source| !functions().contains_key(source)).collect();
        let folder = KERNEL_FOLDER.get().map(AsRef::as_ref);
        for (source, code) in new.iter().zip(in_parallel(&new, |source| {
            compiler::cached(&self.nvrtc, source, self.architecture, self.code, folder)
        })?) {
            let mut function = std::ptr::null_mut();
            // SAFETY: the code is a whole module with one kernel, and its module is never unloaded.
            unsafe {
                let module = result::module::load_data(code.as_ptr().cast())?;
                sys::cuModuleEnumerateFunctions(&mut function, 1, module).result()?;
                sys::cuFuncLoad(function).result()?;
            }
            functions().insert(source.to_string(), Handle(function));
        }
        Ok(sources.iter().map(|source| functions()[source]).collect())
    }
}
