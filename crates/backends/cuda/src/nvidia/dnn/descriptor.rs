//! cuDNN's descriptors, which are bags of typed attributes.

use std::ffi::c_void;
use std::ptr;

use cudarc::cudnn::sys::{
    self, cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t as Type,
    cudnnBackendDescriptorType_t as Kind,
};

use super::CUDNN;
use crate::nvidia::Error;
use crate::nvidia::library::{Handle, call, status};

/// A Rust type with the layout of one of cuDNN's attribute types.
pub trait Value: Copy {
    const TYPE: Type;
}

macro_rules! values {
    ($($rust:ty => $cudnn:ident,)*) => {
        $(impl Value for $rust {
            const TYPE: Type = Type::$cudnn;
        })*
    };
}

values! {
    bool => CUDNN_TYPE_BOOLEAN,
    i64 => CUDNN_TYPE_INT64,
    f32 => CUDNN_TYPE_FLOAT,
    *mut c_void => CUDNN_TYPE_VOID_PTR,
    sys::cudnnHandle_t => CUDNN_TYPE_HANDLE,
    sys::cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    sys::cudnnConvolutionMode_t => CUDNN_TYPE_CONVOLUTION_MODE,
    sys::cudnnPointwiseMode_t => CUDNN_TYPE_POINTWISE_MODE,
    sys::cudnnNanPropagation_t => CUDNN_TYPE_NAN_PROPOGATION,
    sys::cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE,
    Link => CUDNN_TYPE_BACKEND_DESCRIPTOR,
}

/// A descriptor as the value of another's attribute. It must outlive that other.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Link(sys::cudnnBackendDescriptor_t);

pub struct Descriptor(Handle<sys::cudnnBackendDescriptor_t>);

impl Descriptor {
    pub fn new(kind: Kind) -> Result<Self, Error> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(CUDNN, cudnnBackendCreateDescriptor(kind, &mut handle)) }?;
        Ok(Self(Handle(handle)))
    }

    pub fn handle(&self) -> sys::cudnnBackendDescriptor_t {
        self.0.0
    }

    pub fn link(&self) -> Link {
        Link(self.handle())
    }

    pub fn set<V: Value>(self, name: Name, values: &[V]) -> Result<Self, Error> {
        let count = values.len() as i64;
        let values = values.as_ptr().cast();
        // SAFETY: cuDNN copies `count` values of the type that is given.
        unsafe {
            call!(
                CUDNN,
                cudnnBackendSetAttribute(self.handle(), name, V::TYPE, count, values)
            )
        }?;
        Ok(self)
    }

    /// Checks the attributes, and makes the descriptor usable.
    pub fn finalize(self) -> Result<Self, Error> {
        // SAFETY: the descriptor is alive, as are those that it links to.
        unsafe { call!(CUDNN, cudnnBackendFinalize(self.handle())) }?;
        Ok(self)
    }

    /// Like [`Self::finalize`], but `None` if cuDNN refuses. It has many statuses for an engine
    /// that does not fit a problem, so only a missing library or a lack of memory is an error.
    pub fn finalize_if_supported(self) -> Result<Option<Self>, Error> {
        // SAFETY: the descriptor is alive, as are those that it links to.
        let status = unsafe { status!(CUDNN, cudnnBackendFinalize(self.handle())) }?;
        match CUDNN.check("cudnnBackendFinalize", status) {
            Ok(()) => Ok(Some(self)),
            Err(Error::Call { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn integer(&self, name: Name) -> Result<i64, Error> {
        let mut value = [0_i64];
        // SAFETY: the buffer has the type that is given.
        unsafe { self.get(name, i64::TYPE, &mut value) }?;
        Ok(value[0])
    }

    /// An engine's numerical notes and its behavior notes. They are numbers, since a newer cuDNN
    /// may have more than cudarc's enums.
    pub fn notes(&self) -> Result<[Vec<u32>; 2], Error> {
        let read = |name, note_type| {
            let mut notes = vec![0_u32; 32];
            // SAFETY: both types of note are C enums.
            let count = unsafe { self.get(name, note_type, &mut notes) }?;
            notes.truncate(count);
            Ok::<_, Error>(notes)
        };
        Ok([
            read(
                Name::CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                Type::CUDNN_TYPE_NUMERICAL_NOTE,
            )?,
            read(
                Name::CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                Type::CUDNN_TYPE_BEHAVIOR_NOTE,
            )?,
        ])
    }

    /// The number of descriptors in an attribute.
    pub fn count(&self, name: Name) -> Result<usize, Error> {
        // SAFETY: the buffer has the type that is given.
        unsafe { self.get::<Link>(name, Link::TYPE, &mut []) }
    }

    /// At most `most` of the descriptors in an attribute, which are of the given kind.
    pub fn descriptors(&self, name: Name, kind: Kind, most: usize) -> Result<Vec<Self>, Error> {
        let mut descriptors = Vec::new();
        for _ in 0..most {
            descriptors.push(Self::new(kind)?);
        }
        let mut links: Vec<_> = descriptors.iter().map(Self::link).collect();
        // SAFETY: the buffer has the type that is given. cuDNN fills the descriptors in it.
        let count = unsafe { self.get(name, Link::TYPE, &mut links) }?;
        descriptors.truncate(count);
        Ok(descriptors)
    }

    /// Reads an attribute into `buffer`, and returns how many values cuDNN reports.
    ///
    /// # Safety
    /// `T` must have the layout of `value_type`.
    unsafe fn get<T>(
        &self,
        name: Name,
        value_type: Type,
        buffer: &mut [T],
    ) -> Result<usize, Error> {
        let room = buffer.len() as i64;
        let values = match room {
            0 => ptr::null_mut(),
            _ => buffer.as_mut_ptr().cast(),
        };
        let handle = self.handle();
        let mut count = 0;
        // SAFETY: cuDNN writes at most `room` values, and the caller vouches for their type.
        unsafe {
            call!(
                CUDNN,
                cudnnBackendGetAttribute(handle, name, value_type, room, &mut count, values)
            )
        }?;
        Ok(count as usize)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is owned, and is destroyed once.
        _ = unsafe { call!(CUDNN, cudnnBackendDestroyDescriptor(self.handle())) };
    }
}

/// Owns descriptors that link to earlier ones, and drops the last first.
#[derive(Default)]
pub struct Descriptors(Vec<Descriptor>);

impl Descriptors {
    pub fn keep(&mut self, descriptor: Descriptor) -> Link {
        let link = descriptor.link();
        self.0.push(descriptor);
        link
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        self.0.reverse();
    }
}
