//! Finds an NVRTC library that suits both the driver and the GPU. A machine may have several, or only the wrong one.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use libloading::Library;

use crate::{Error, Result};

const NAMES: [&str; 3] = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"];

type Program = *mut c_void;
/// 0 is success.
type Status = c_int;

/// What compiled code must run on.
#[derive(Clone, Copy)]
pub struct Target {
    /// The major version of the newest CUDA that the driver runs.
    pub driver: i32,
    /// 90 for compute capability 9.0.
    pub architecture: i32,
}

pub struct Nvrtc {
    library: Library,
    pub version: [i32; 2],
}

impl Target {
    /// Why an NVRTC of this version, which knows these architectures, will not do.
    pub fn misfit(self, [major, minor]: [i32; 2], architectures: &[i32]) -> Option<String> {
        if major > self.driver {
            let needed = if major == 13 { "driver 580 or later" } else { "a newer driver" };
            return Some(format!("NVRTC {major}.{minor} needs {needed}"));
        }
        let architecture = self.architecture;
        (!architectures.contains(&architecture))
            .then(|| format!("NVRTC {major}.{minor} cannot compile for sm_{architecture}"))
    }

    pub fn advice(self) -> String {
        let package = if self.driver >= 13 { "nvidia-cuda-nvrtc>=13,<14" } else { "nvidia-cuda-nvrtc-cu12>=12.8" };
        format!("`pip install '{package}'`, and put its lib folder on LD_LIBRARY_PATH")
    }
}

impl Nvrtc {
    pub fn find(target: Target) -> Result<Nvrtc> {
        let mut first_misfit = None;
        for (nvrtc, architectures) in NAMES.into_iter().filter_map(|name| Nvrtc::open(name).ok()) {
            match target.misfit(nvrtc.version, &architectures) {
                None => return Ok(nvrtc),
                Some(misfit) => _ = first_misfit.get_or_insert(misfit),
            }
        }
        let problem = first_misfit.unwrap_or_else(|| "NVRTC (libnvrtc.so.12 or .13) is not on the library path".into());
        Err(Error(format!("{problem}; {}", target.advice())))
    }

    /// With the architectures that it knows.
    fn open(name: &str) -> Result<(Nvrtc, Vec<i32>)> {
        // SAFETY: NVRTC's initializers are sound, and the calls have nvrtc.h's types and room for their results.
        unsafe {
            let library = Library::new(name).map_err(|cause| Error(cause.to_string()))?;
            let nvrtc = Nvrtc { library, version: [0; 2] };
            let [mut major, mut minor, mut count] = [0; 3];
            nvrtc.function::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status>("nvrtcVersion")?(
                &mut major, &mut minor,
            );
            nvrtc.function::<unsafe extern "C" fn(*mut c_int) -> Status>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = vec![0; count as usize];
            nvrtc.function::<unsafe extern "C" fn(*mut c_int) -> Status>("nvrtcGetSupportedArchs")?(
                architectures.as_mut_ptr(),
            );
            Ok((Nvrtc { version: [major, minor], ..nvrtc }, architectures))
        }
    }

    /// # Safety
    /// `F` must be the function's type, and the result must not outlive `self`.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type.
        unsafe { self.library.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| Error(format!("NVRTC lacks {name}")))
    }

    /// # Safety
    /// `program` must be alive, and `what` one of NVRTC's results, such as `CUBIN`.
    unsafe fn fetch(&self, program: Program, what: &str) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: all such results come through these two calls, and the buffer has the size that the first gives.
        unsafe {
            self.function::<unsafe extern "C" fn(Program, *mut usize) -> Status>(&format!("nvrtcGet{what}Size"))?(
                program, &mut size,
            );
            let mut bytes = vec![0; size];
            self.function::<unsafe extern "C" fn(Program, *mut u8) -> Status>(&format!("nvrtcGet{what}"))?(
                program,
                bytes.as_mut_ptr(),
            );
            Ok(bytes)
        }
    }

    pub fn compile(&self, source: &str, options: &[String], kind: &str) -> Result<Vec<u8>> {
        type Texts = *const *const c_char;
        type Create = unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> Status;
        type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> Status;
        let text = |text: &str| CString::new(text).expect("sources and options are text");
        let source = text(source);
        let options = Vec::from_iter(options.iter().map(|option| text(option)));
        let pointers = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
        let mut program = null_mut();
        // SAFETY: the calls have nvrtc.h's types, and the texts outlive the program, which is destroyed once.
        unsafe {
            let compile = self.function::<Compile>("nvrtcCompileProgram")?;
            let destroy = self.function::<unsafe extern "C" fn(*mut Program) -> Status>("nvrtcDestroyProgram")?;
            if self.function::<Create>("nvrtcCreateProgram")?(&mut program, source.as_ptr(), null(), 0, null(), null())
                != 0
            {
                return Err(Error("NVRTC cannot start a program".into()));
            }
            let outcome = match compile(program, pointers.len() as c_int, pointers.as_ptr()) {
                0 => self.fetch(program, kind),
                status => self.fetch(program, "ProgramLog").and_then(|log| {
                    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
                    Err(Error(format!("NVRTC failed with status {status}: {}", log.trim())))
                }),
            };
            destroy(&mut program);
            outcome
        }
    }
}
